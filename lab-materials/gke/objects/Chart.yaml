apiVersion: v2
name: objects
description: Installs the objects given as values. Unlike kubernetes_manifest, it can be planned before their CRDs exist.
version: 1.0.0
