"""A class's MinIO, and each attendee's project. These carry a label of their own, so `reset` leaves them alone."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from shrinklab.classroom.roster import Attendee
from shrinklab.openshift import kube
from shrinklab.openshift.kserve_manifests import DASHBOARD
from shrinklab.openshift.placement import Placement
from shrinklab.records import JsonObject
from shrinklab.storage.connection import DEFAULT_BUCKET, Connection, join

SHARED = "shrinklab-class"
ADMIN = "instructor.admin"  # no project can have this name
HOST = f"minio.{SHARED}.svc.cluster.local:9000"
PREFETCH_BUCKET = "prefetched"
RUNS_PER_DAY = 20  # a run's volume counts against the quota until its pods are collected, a day later
STANDING_CLAIMS = 2  # the workbench's, and the pipeline server's database


def class_object(
    kind: str,
    name: str,
    namespace: str,
    labels: Mapping[str, str] = {},
    annotations: Mapping[str, str] = {},
    **fields: Any,
) -> JsonObject:
    made = kube.manifest(kind, name, annotations=annotations, **fields)
    made["metadata"]["labels"] = {"app.kubernetes.io/part-of": SHARED, **labels}
    made["metadata"] |= {"namespace": namespace} if namespace else {}
    return made


def _volume(name: str, namespace: str, gb: int) -> JsonObject:
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": f"{gb}Gi"}}}
    return class_object("PersistentVolumeClaim", name, namespace, DASHBOARD, spec=spec)


def _policy(attendee: Attendee) -> JsonObject:
    """Build the S3 policy that lets an attendee write under their own prefix, and read what was prefetched."""
    bucket, prefetched = f"arn:aws:s3:::{attendee.bucket or DEFAULT_BUCKET}", f"arn:aws:s3:::{PREFETCH_BUCKET}"
    own = join(attendee.prefix, "*")
    statements = [
        {
            "Action": [
                "s3:GetObject",
                "s3:PutObject",
                "s3:DeleteObject",
                "s3:AbortMultipartUpload",
                "s3:ListMultipartUploadParts",
            ],
            "Resource": [f"{bucket}/{own}"],
        },
        {"Action": ["s3:ListBucket", "s3:ListBucketMultipartUploads", "s3:GetBucketLocation"], "Resource": [bucket]},
        {"Action": ["s3:GetObject", "s3:ListBucket"], "Resource": [prefetched, f"{prefetched}/*"]},
    ]
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement} for statement in statements]}


def setup_script(attendees: list[Attendee], keys: dict[str, str]) -> str:
    """Write the script that creates buckets, users and policies with MinIO's client. It can be run again."""
    buckets = sorted({PREFETCH_BUCKET, *(attendee.bucket or DEFAULT_BUCKET for attendee in attendees)})
    lines = ["set -e", 'cd "$(mktemp -d)"', *(f"mc mb --ignore-existing class/{bucket}" for bucket in buckets)]
    for attendee in attendees:
        user = f"key-{attendee.namespace}"
        lines += [
            f"echo {shlex.quote(json.dumps(_policy(attendee)))} > policy.json",
            f"mc admin user add class {user} {keys[attendee.namespace]}",
            f"mc admin policy create class {user} policy.json",
            f"mc admin policy attach class {user} --user {user}",
        ]
    return "\n".join(lines) + "\n"


def storage(attendees: list[Attendee], keys: dict[str, str], gb: int, image: str) -> list[JsonObject]:
    """Build the class's shared MinIO, with a job that sets it up."""
    labels = {"app": "minio"}
    root = {
        "MINIO_ROOT_USER": ADMIN,
        "MINIO_ROOT_PASSWORD": keys[ADMIN],
        "MC_HOST_class": f"http://{ADMIN}:{keys[ADMIN]}@{HOST}",
    }
    common = {
        "image": image,
        "envFrom": [{"secretRef": {"name": "minio-root"}}],
        "env": [{"name": "MC_CONFIG_DIR", "value": "/tmp/mc"}],
    }
    server = {
        "containers": [
            {
                "name": "minio",
                **common,
                "args": ["server", "/data"],
                "volumeMounts": [{"name": "data", "mountPath": "/data"}],
            }
        ],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "minio"}}],
    }
    setup = {
        "restartPolicy": "OnFailure",
        "containers": [
            {
                "name": "mc",
                **common,
                "command": ["sh", "/setup/setup.sh"],
                "volumeMounts": [{"name": "setup", "mountPath": "/setup"}],
            }
        ],
        "volumes": [{"name": "setup", "secret": {"secretName": "minio-setup"}}],
    }
    deployment = {
        "selector": {"matchLabels": labels},
        "strategy": {"type": "Recreate"},
        "template": {"metadata": {"labels": labels}, "spec": server},
    }
    return [
        class_object("Namespace", SHARED, "", DASHBOARD),
        class_object("Secret", "minio-root", SHARED, stringData=root),
        class_object("Secret", "minio-setup", SHARED, stringData={"setup.sh": setup_script(attendees, keys)}),
        _connection("minio-models", SHARED, Connection(f"http://{HOST}", DEFAULT_BUCKET, ADMIN, keys[ADMIN])),
        _volume("minio", SHARED, gb),
        class_object("Deployment", "minio", SHARED, spec=deployment),
        class_object("Service", "minio", SHARED, spec={"selector": labels, "ports": [{"name": "s3", "port": 9000}]}),
        class_object(
            "Job",
            "minio-setup",
            SHARED,
            spec={"backoffLimit": 20, "ttlSecondsAfterFinished": 600, "template": {"spec": setup}},
        ),
    ]


def _connection(name: str, namespace: str, connection: Connection) -> JsonObject:
    annotations = {
        "opendatahub.io/connection-type": "s3",
        "opendatahub.io/connection-type-ref": "s3",
        "openshift.io/display-name": name,
    }
    values = connection.variables() | {"AWS_DEFAULT_REGION": "us-east-1"}
    return class_object(
        "Secret", name, namespace, DASHBOARD | {"opendatahub.io/managed": "true"}, annotations, stringData=values
    )


def lab(attendee: Attendee, key: str, secret_name: str, placement: Placement, gb: int) -> list[JsonObject]:
    """Build one attendee's project. Their name is taken to be their user name on the cluster."""
    namespace, bucket, secret = (
        attendee.namespace,
        attendee.bucket or DEFAULT_BUCKET,
        kube.secret_names(secret_name)[0],
    )
    quota = {f"requests.{resource}": str(2 * int(count)) for resource, count in placement.limits.items()} | {
        "persistentvolumeclaims": str(STANDING_CLAIMS + RUNS_PER_DAY)
    }
    credentials = {"secretName": secret, "accessKey": "AWS_ACCESS_KEY_ID", "secretKey": "AWS_SECRET_ACCESS_KEY"}
    store = {
        "host": HOST,
        "scheme": "http",
        "bucket": bucket,
        "basePath": join(attendee.prefix, "pipelines"),
        "region": "us-east-1",
    }
    subjects = [
        {"kind": "User", "name": attendee.name},
        {"kind": "ServiceAccount", "name": "workbench", "namespace": namespace},
    ]
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "admin"}
    return [
        class_object(
            "Namespace",
            namespace,
            "",
            DASHBOARD | {"modelmesh-enabled": "false"},
            {"openshift.io/display-name": attendee.name},
        ),
        class_object("RoleBinding", "attendee", namespace, roleRef=role, subjects=subjects),
        class_object("ResourceQuota", "lab", namespace, spec={"hard": quota}),
        _connection(secret, namespace, Connection(f"http://{HOST}", bucket, f"key-{namespace}", key)),
        class_object(
            "DataSciencePipelinesApplication",
            "dspa",
            namespace,
            spec={
                "dspVersion": "v2",
                "objectStorage": {"externalStorage": store | {"s3CredentialsSecret": credentials}},
            },
        ),
        _volume("workbench", namespace, gb),
    ]
