"""The .deb and its systemd unit, installed under a root of their own."""

import configparser
import os
import shlex
import subprocess

import pytest
from harness import BINARY, ROOT, eventually, fetch

UNITS = ("gpulore.service", "gpulore-devices.service")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """Two revisions, oldest first."""
    folder = tmp_path_factory.mktemp("packages")
    build = (ROOT / "deploy/deb/build", BINARY, folder)
    return [run(*build, env={**os.environ, "DEB_REVISION": revision}).strip() for revision in "12"]


@pytest.fixture
def root(node, packages):
    made = node.dir / "root"
    for folder in ("etc", "var/lib/dpkg"):
        (made / folder).mkdir(parents=True)
    dpkg(made, "--install", packages[0])
    return made


def dpkg(root, *arguments):
    as_root = [] if os.geteuid() == 0 else ["unshare", "--map-root-user"]
    # The empty root has none of the package's dependencies.
    options = (f"--root={root}", f"--log={root}/dpkg.log", "--force-script-chrootless", "--force-depends")
    run(*as_root, "dpkg", *options, *arguments, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})


def start_service(node, root):
    """Runs the unit's own command, with its paths under the root."""
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(root / "lib/systemd/system/gpulore.service")
    service = unit["Service"]
    for parent, name in (("var/lib", "StateDirectory"), ("run", "RuntimeDirectory")):
        (root / parent / service[name]).mkdir(parents=True, exist_ok=True)
    command = [f"{root}{word}" if word.startswith("/") else word for word in shlex.split(service["ExecStart"])]
    env = {name: value for name, value in node.env.items() if name != "GPULORE_DATA_DIR"}
    node.server = node.spawn(*command, env={**env, "GPULORE_LISTEN": f"127.0.0.1:{node.port}"})
    eventually(lambda: fetch(f"{node.url}/readyz")[0] == 200)


def test_it_brings_its_user_and_completions_and_enables_the_service(root):
    assert (root / "etc/passwd").read_text().startswith("gpulore:")
    assert (root / "etc/group").read_text().startswith("gpulore:")
    assert (root / "etc/systemd/system/multi-user.target.wants/gpulore.service").is_symlink()
    for file in ("bash-completion/completions/gpulore", "zsh/vendor-completions/_gpulore"):
        assert "diagnose" in (root / "usr/share" / file).read_text()
    assert "diagnose" in (root / "usr/share/fish/vendor_completions.d/gpulore.fish").read_text()


def test_it_brings_slurms_scripts_and_makes_the_folder_that_they_write(root):
    run("systemd-tmpfiles", "--create", f"--root={root}")
    assert (root / "run/gpulore-allocations").stat().st_mode & 0o777 == 0o755
    for script in ("prolog", "epilog", "health-check"):
        assert os.access(root / "usr/share/gpulore/slurm" / script, os.X_OK)


def test_the_service_records_and_its_history_outlives_an_upgrade_and_a_removal(node, root, packages):
    socket = root / "run/gpulore/gpulore.sock"

    def peak():
        return node.cli("peak", "--socket", socket)["gpus"][0]["peak_percent"]

    node.drive({"gpu0.util": 87})
    start_service(node, root)
    assert socket.stat().st_mode & 0o777 == 0o660
    eventually(lambda: peak() == 87)
    node.stop()
    node.drive({"gpu0.util": 5})
    (root / "etc/default/gpulore").write_text("GPULORE_RETENTION=7d\n")

    dpkg(root, "--install", packages[1])
    assert (root / "etc/default/gpulore").read_text() == "GPULORE_RETENTION=7d\n"
    dpkg(root, "--purge", "gpulore")
    assert not (root / "usr/bin/gpulore").exists()
    dpkg(root, "--install", packages[1])
    start_service(node, root)
    assert peak() == 87


def test_systemd_accepts_the_units(root, tmp_path):
    for name in UNITS:
        unit = (root / "lib/systemd/system" / name).read_text()
        (tmp_path / name).write_text(unit.replace("=/usr/bin/gpulore", f"={root}/usr/bin/gpulore"))
    run("systemd-analyze", "verify", "--recursive-errors=no", "--man=no", *(tmp_path / name for name in UNITS))


def test_the_service_is_exposed_at_most_3_of_10():
    run("systemd-analyze", "security", "--offline=true", "--threshold=30", ROOT / "deploy/systemd/gpulore.service")
