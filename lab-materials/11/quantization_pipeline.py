"""Write quantization_pipeline.yaml into the current folder. SHRINKLAB_* variables, such as SHRINKLAB_IMAGE, apply."""

from shrinklab.cli import main

if __name__ == "__main__":
    main(["compile", "quantization_pipeline.yaml"])
