//! The sandbox's controllers. With a backup, each has its own host name, address and state directory.

use std::path::Path;
use std::{fs, io};

use tokio::process::Command;

use super::files::write_script;
use super::supervisor::logged;

/// `on primary|backup COMMAND…`. Both machines have their state at the same path, as real ones would.
const ON: &str = r#"exec unshare --uts --mount sh -ec '
hostname "$0"
[ "$0" = primary ] || mount --bind "$EBBTIDE_SANDBOX/$0-state" "$EBBTIDE_SANDBOX/state"
exec "$@"' "$@""#;

/// Slurm 23.11 and later take a node's address from its first registration. On loopback the route
/// chooses where a call comes from, so each VM has the routes to the controllers until it has registered.
const SLURMD_IN_TURN: &str = r#"exec 9>registration.lock && flock 9
own=$(sed -n '2s/ .*//p' /etc/hosts)
for address in ADDRESSES; do ip route replace local "$address" dev lo src "$own" table local; done
slurmd "$@" 9>&- &
for _ in $(seq 100); do
    sleep 0.3
    sinfo -h -n "$(hostname)" -O statecomplete: 2>&1 | grep -qE 'powering_up|rror' || break
done
exec 9>&-
wait"#;

pub(super) struct Controller {
    /// `None` for the sandbox's own.
    pub host: Option<&'static str>,
    pub address: &'static str,
}

pub(super) const ONLY: Controller = Controller { host: None, address: "127.0.0.1" };
pub(super) const BOTH: [Controller; 2] = [
    Controller { host: Some("primary"), address: "127.0.0.11" },
    Controller { host: Some("backup"), address: "127.0.0.12" },
];

impl Controller {
    pub fn is_backup(&self) -> bool {
        self.host == Some("backup")
    }

    /// Its own name for one of the sandbox's files.
    pub fn file(&self, name: &str) -> String {
        if self.is_backup() { format!("backup-{name}") } else { name.to_owned() }
    }

    pub fn command(&self, dir: &Path, program: &Path, log: &str) -> io::Result<Command> {
        let Some(host) = self.host else { return logged(program, &dir.join(log)) };
        let mut command = logged(dir.join("on"), &dir.join(log))?;
        command.arg(host).arg(program);
        Ok(command)
    }
}

/// Makes the backup's files, and returns the lines for slurm.conf.
pub(super) fn prepare(dir: &Path) -> io::Result<String> {
    fs::create_dir(dir.join("backup-state"))?;
    write_script(&dir.join("on"), ON)?;
    let addresses = BOTH.map(|controller| controller.address).join(" ");
    write_script(&dir.join("slurmd-in-turn"), &SLURMD_IN_TURN.replace("ADDRESSES", &addresses))?;
    let (mut lines, mut hosts) = (String::new(), fs::read_to_string(dir.join("hosts"))?);
    for Controller { host, address } in BOTH {
        let host = host.unwrap_or_default();
        lines += &format!("SlurmctldHost={host}({address})\n");
        hosts += &format!("{address} {host}\n");
    }
    fs::write(dir.join("hosts"), hosts)?;
    // A slurmctld kills the process that its pid file names, so each needs its own.
    Ok(format!(
        "{lines}SlurmctldTimeout=4\nCommunicationParameters=NoCtldInAddrAny\nSlurmctldPidFile={}/state/slurmctld.pid",
        dir.display()
    ))
}
