//! Each VM's first serial port: what a real guest wrote there, or else a few lines that suit the VM's state.

use serde::Deserialize;
use serde_json::json;

use super::call::Call;
use super::cloud::{Cloud, Payload};
use super::errors::{Problem, Reply};
use crate::world::{Kind, Refusal, Status, Vm, Zone};

/// Compute Engine keeps as much.
const KEPT_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Console {
    text: String,
    /// The bytes that came before `text`.
    dropped: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Write {
    #[serde(rename = "kind")]
    _kind: String,
    vm: String,
    text: String,
}

impl Console {
    fn imagined(name: &str, vm: &Vm<Payload>) -> Console {
        let ending = match (vm.booted, vm.boot_fails) {
            (true, _) => "[  OK  ] Started slurmd.service - Slurm node daemon.\n",
            (_, true) => {
                "google_metadata_script_runner: startup-script: mount.nfs: Connection timed out\n\
                 google_metadata_script_runner: startup-script failed: exit status 32\n"
            }
            _ => "",
        };
        let text = format!(
            "[    0.000000] Linux version 6.1.0-cloud-amd64\n\
             [    2.104512] systemd[1]: Hostname set to <{name}>.\n\
             [  OK  ] Reached target network-online.target - Network is Online.\n\
             google_metadata_script_runner: Starting startup scripts.\n{ending}"
        );
        Console { text, dropped: 0 }
    }

    /// The first place in `text` that is at or after byte `at` of it, and begins a character.
    fn boundary(&self, at: usize) -> usize {
        (at..self.text.len()).find(|&at| self.text.is_char_boundary(at)).unwrap_or(self.text.len())
    }
}

impl Cloud {
    pub fn write_console(&mut self, Write { vm, text, .. }: Write) -> anyhow::Result<()> {
        let server = self.powered_vm(&vm).and_then(|id| self.servers.get_mut(&id));
        let server = server.ok_or_else(|| anyhow::anyhow!("no VM named {vm:?} is running"))?;
        let console = server.console.get_or_insert_default();
        console.text += &text;
        let excess = console.boundary(console.text.len().saturating_sub(KEPT_BYTES));
        console.text.drain(..excess);
        console.dropped += excess;
        Ok(())
    }
}

impl Call<'_> {
    pub fn serial_port(&self, zone: Zone, name: &str) -> Reply {
        let vm = self.find_vm(zone, name)?;
        if vm.status != Status::Running {
            return Err(self.refuse(Refusal::NotReady(Kind::Vm, vm.name)));
        }
        let imagined = Console::imagined(name, vm);
        let console =
            self.servers.get(&vm.id).and_then(|server| server.console.as_ref()).unwrap_or(&imagined);
        let text = self.parameter("start").unwrap_or("0");
        let start: i64 = text.parse().map_err(|_| Problem::invalid("start", text, "Must be an integer."))?;
        // A negative start counts from the end.
        let length = console.dropped + console.text.len();
        let start = if start < 0 { length as i64 + start } else { start }.max(0) as usize;
        let start = console.boundary(start.saturating_sub(console.dropped));
        Ok(json!({
            "kind": "compute#serialPortOutput",
            "contents": console.text[start..],
            "start": (console.dropped + start).to_string(),
            "next": length.to_string(),
        }))
    }
}
