"""Stands in for `gh release`. FAKE_GH names a folder that holds a folder of assets for each release."""

import json
import os
import shutil
import sys
from pathlib import Path

releases = Path(os.environ["FAKE_GH"])
_, verb, *arguments = sys.argv[1:]
if not os.environ.get("GH_TOKEN") or verb == os.environ.get("FAKE_GH_REFUSES"):
    sys.exit("HTTP 401")

if verb == "list":
    print(
        json.dumps([{"tagName": it.name, "isDraft": (it / ".draft").exists()} for it in releases.iterdir()])
    )
    sys.exit()
release = releases / arguments[0]
if verb == "create":
    release.mkdir()
    if "--draft" in arguments:
        (release / ".draft").touch()
    notes = arguments.index("--notes-file") + 1
    shutil.copy(arguments[notes], release / ".notes")
    for asset in arguments[notes + 1 :]:
        shutil.copy(asset, release)
elif verb == "edit" and "--draft=false" in arguments:
    (release / ".draft").unlink()
elif verb == "delete":
    shutil.rmtree(release)
elif verb == "download":
    shutil.copy(
        release / arguments[arguments.index("--pattern") + 1], arguments[arguments.index("--dir") + 1]
    )
else:
    sys.exit(f"unknown command {verb}")
