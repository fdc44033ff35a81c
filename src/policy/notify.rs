//! `[[notify]]`: whom the service tells of what happens. The policy names a webhook's file, never its URL.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::keys;
use super::kinds::{AbsolutePath, Section};
use super::table::{Table, Value};

/// In a command's arguments, it stands for the owner of the job.
pub const USER: &str = "{user}";
pub const SUBJECT: &str = "{subject}";

/// The kinds of journal entry that are sent, each with its headline.
pub const KINDS: [(&str, &str); 9] = [
    ("maintenance_announced", "maintenance is announced"),
    ("maintenance_begun", "maintenance has begun"),
    ("maintenance_over", "maintenance is over"),
    ("job_at_risk", "a job is at risk"),
    ("rollout_halted", "a rollout has halted"),
    ("health_alarm", "many nodes fail their health checks"),
    ("breaker_open", "a breaker has tripped"),
    ("budget_warning", "a budget is running out"),
    ("budget_cap", "a budget's cap is reached"),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Notify {
    pub destinations: Vec<Destination>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub channel: Channel,
    pub format: Format,
    pub kinds: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Channel {
    WebhookFile(PathBuf),
    Command(Vec<String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Json,
    Slack,
    Text,
}

impl Format {
    pub(super) const ALL: [Format; 3] = [Format::Json, Format::Slack, Format::Text];

    pub(super) fn name(self) -> &'static str {
        match self {
            Format::Json => "json",
            Format::Slack => "slack",
            Format::Text => "text",
        }
    }
}

impl Channel {
    /// Such a command is run only for what concerns one user.
    pub fn addresses_owner(&self) -> bool {
        matches!(self, Channel::Command(words) if words.iter().any(|word| word.contains(USER)))
    }
}

impl fmt::Display for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Channel::WebhookFile(path) => write!(f, "the webhook in {}", path.display()),
            Channel::Command(words) => f.write_str(&words.join(" ")),
        }
    }
}

pub(super) fn read(table: &mut Table<'_, keys::Top>) -> Notify {
    let mut destinations: Vec<Destination> = Vec::new();
    for value in table.items(keys::Top::notify) {
        match read_destination(&value) {
            Some(new) if destinations.iter().any(|old| old.channel == new.channel) => {
                value.error(format!("repeats {}", new.channel), "name it once, with all of its `kinds`");
            }
            destination => destinations.extend(destination),
        }
    }
    Notify { destinations }
}

fn read_destination(value: &Value<'_, Section<keys::Destination>>) -> Option<Destination> {
    let mut table = value.table()?;
    let channel = match (table.get(keys::Destination::webhook_file), table.get(keys::Destination::command)) {
        (Some(file), None) => read_webhook_file(&file).map(Channel::WebhookFile),
        (None, Some(command)) => command.read().map(Channel::Command),
        _ => {
            table.error("needs either `webhook_file` or `command`", "give exactly one of them");
            None
        }
    };
    let format = table.read(keys::Destination::format);
    let kinds =
        Vec::from_iter(table.read(keys::Destination::kinds).into_iter().map(|(kind, _)| kind.to_owned()));
    table.finish();
    let channel = channel?;
    if channel.addresses_owner() && !kinds.is_empty() && !kinds.iter().any(|kind| kind == "job_at_risk") {
        value.error(format!("uses {USER}, but none of its `kinds` has an owner"), "add \"job_at_risk\"");
    }
    let usual = if matches!(channel, Channel::Command(_)) { Format::Text } else { Format::Json };
    Some(Destination { channel, format: format.unwrap_or(usual), kinds })
}

fn read_webhook_file(value: &Value<'_, AbsolutePath>) -> Option<PathBuf> {
    // The usual message would repeat what may be the URL.
    if value.as_text().is_none_or(|text| text.starts_with('/')) {
        return value.read();
    }
    let cure =
        "everyone can read the policy, so put the URL in a file of mode 600, and give that file's path";
    value.error("is not an absolute path", cure);
    None
}
