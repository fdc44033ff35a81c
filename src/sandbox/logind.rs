//! What a sandbox's guest has in place of an ACPI power button, systemd-logind and systemd's shutdown.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, open};

use super::files::write_script;

/// As on a real node, the button is announced, delay locks are waited for, and then every process gets TERM.
const LOGIND: &str = r#"cd "$EBBTIDE_SANDBOX/vm" && mkfifo power-button bus && read -r _ <power-button || exit
echo 'BOOLEAN true;' 1<>bus
flock delay-locks true
kill -TERM -1"#;

const SYSTEMD_INHIBIT: &str = r#"[ "$1 $2" = '--what=shutdown --mode=delay' ] || exit 2
while [ "${1#--}" != "$1" ]; do shift; done
exec flock --shared --no-fork "$EBBTIDE_SANDBOX/vm/delay-locks" "$@""#;

const BUSCTL: &str = r#"case $* in monitor*PrepareForShutdown*) ;; *) exit 2 ;; esac
until [ -p "$EBBTIDE_SANDBOX/vm/bus" ]; do sleep 0.1; done
exec cat <>"$EBBTIDE_SANDBOX/vm/bus""#;

/// Comes first on the agent's `PATH`.
pub(super) fn programs(dir: &Path) -> PathBuf {
    dir.join("systemd")
}

pub(super) fn install(dir: &Path) -> io::Result<()> {
    std::fs::create_dir(programs(dir))?;
    [("logind", LOGIND), ("systemd-inhibit", SYSTEMD_INHIBIT), ("busctl", BUSCTL)]
        .iter()
        .try_for_each(|(name, body)| write_script(&programs(dir).join(name), body))
}

/// `home` is the guest's disk. It fails for a guest that is not yet listening.
pub(super) fn press_button(home: &Path) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    std::fs::File::from(open(home.join("power-button"), flags, Mode::empty())?).write_all(b"\n")
}
