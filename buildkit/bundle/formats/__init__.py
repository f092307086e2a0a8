"""The files that `--as` makes of a bundle: an archive, a container image or a Lambda function."""

from collections.abc import Mapping

from buildkit.bundle.application import Format
from buildkit.bundle.formats.aws_lambda import LambdaFunction
from buildkit.bundle.formats.oci import OciImage
from buildkit.bundle.formats.tar import TarArchive

FORMATS: Mapping[str, Format] = {"tar": TarArchive(), "oci": OciImage(), "lambda": LambdaFunction()}
