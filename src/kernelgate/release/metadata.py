"""What a released wheel says about itself."""

from pathlib import Path
from zipfile import BadZipFile

from installer.sources import WheelFile
from packaging.metadata import RawMetadata, parse_email

from kernelgate.errors import Failed


def read_metadata(wheel: Path) -> RawMetadata:
    try:
        with WheelFile.open(wheel) as archive:
            return parse_email(archive.read_dist_info("METADATA"))[0]
    except (BadZipFile, KeyError, ValueError) as error:
        raise Failed(f"pip could not install {wheel}, whose metadata cannot be read: {error}") from None
