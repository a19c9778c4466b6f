"""A build of the extension, with the client packages that go with it."""

import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness import MAJOR, ROOT, Installation, run


@dataclass(frozen=True)
class Build:
    installation: Installation
    #: The sources of the client packages.
    clients: Path
    #: An empty folder of its own, which the servers' user can read.
    scratch: Path

    @classmethod
    def find(cls, name: str | None, scratch: Path) -> "Build":
        """`name` is a bundle's folder or a released version. None is the staged build."""
        scratch.mkdir()
        if name is None:
            return cls(Installation.staged(), ROOT / "clients", scratch)
        bundle = Path(name).resolve()
        if not (bundle / "install.sh").exists():
            run([str(ROOT / "scripts/build-releases"), name], env=os.environ)
            bundle = Path(os.environ["RATE_LIMIT_CACHE"], "releases", name, str(MAJOR))
        installation = Installation.bare(scratch / "postgresql")
        target = {"PG_CONFIG": installation.bin("pg_config"), "DESTDIR": ""}
        run([str(bundle / "install.sh")], env=os.environ | target)
        clients = bundle / "clients"
        return cls(installation, clients if clients.exists() else ROOT / "clients", scratch)

    @cached_property
    def native_driver(self) -> str:
        program = str(self.scratch / "native")
        libpq = run(["pkg-config", "--cflags", "--libs", "libpq"]).split()
        run(["cc", "-O2", "-pthread", "-o", program, str(ROOT / "bench/drivers/native.c"), *libpq])
        return program

    @cached_property
    def node_driver(self) -> str:
        """It lies inside a compiled copy of the package, and so can import that by its name."""
        package = self.scratch / "node"
        built = shutil.ignore_patterns("node_modules", "dist")
        shutil.copytree(self.clients / "node", package, ignore=built)
        (package / "node_modules").symlink_to(ROOT / "node_modules")
        run([str(ROOT / "node_modules/.bin/tsc"), "--noCheck"], cwd=package)
        return str(shutil.copy(ROOT / "bench/drivers/node.mjs", package))
