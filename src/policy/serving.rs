//! How the service is reached, and what it shares with a backup controller and with the site.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use super::Policy;
use super::site::SiteSettings;
use super::table::{Table, Value};

const DEFAULT_PORT: u16 = 9787;
const MAX_HOSTS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Serving {
    /// A directory that all controllers see.
    pub shared_dir: Option<PathBuf>,
    pub http: Http,
    pub site: SiteSettings,
    /// Every client of Slurm or the cloud that is made from this policy refuses to change anything.
    pub shadow: bool,
}

/// The status page, the metrics and the health route.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Http {
    pub listen: Option<SocketAddr>,
    /// Names by which they may be asked for, in lower case.
    pub allowed_hosts: Vec<String>,
}

pub(super) fn read(root: &mut Table<'_>, site: SiteSettings) -> Serving {
    let shared_dir = root.path("shared_dir");
    let mut table = root.section("http");
    let is_address = |text: &str| text == "off" || text.parse().is_ok_and(|at: SocketAddr| at.port() != 0);
    let rule = format!("give an IP address and a port, like \"127.0.0.1:{DEFAULT_PORT}\", or \"off\"");
    let listen = match table.get("listen").and_then(|value| value.name(is_address, &rule)) {
        Some(text) => text.parse().ok(),
        None => Some((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into()),
    };
    let hosts = table.get("allowed_hosts").map(|value| value.list(MAX_HOSTS)).unwrap_or_default();
    let allowed_hosts = hosts.iter().filter_map(read_host).collect();
    table.finish();
    Serving { shared_dir, http: Http { listen, allowed_hosts }, site, shadow: false }
}

fn read_host(value: &Value<'_>) -> Option<String> {
    let is_host = |name: &str| {
        (1..=253).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    Some(value.name(is_host, "give a host name with no scheme or port")?.to_ascii_lowercase())
}

impl Policy {
    /// For `serve --shadow`. What it only imagines must reach neither people nor the real service's files.
    pub fn into_shadow(self) -> Policy {
        Policy {
            state_dir: super::locate::shadow_dir(&self.state_dir),
            serving: Serving { shared_dir: None, shadow: true, ..self.serving },
            notify: Default::default(),
            ..self
        }
    }
}
