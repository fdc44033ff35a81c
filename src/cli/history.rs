//! What the commands that read the journal share. They need no running service.

use std::path::Path;

use anyhow::Context;
use clap::Args;

use super::{BadInput, load_policy};
use crate::policy::Policy;
use crate::report::Boot;
use crate::store::journal::Journal;
use crate::time::{Span, Time};

#[derive(Args)]
pub struct Selection {
    /// Only this pool
    #[arg(long)]
    pub pool: Option<String>,
    /// From this long ago, such as 7d, or from a date or time in UTC [default: all history]
    #[arg(long, value_parser = parse_since)]
    pub since: Option<Time>,
    /// Up to this long ago, or up to a date or time in UTC
    #[arg(long, value_parser = parse_since)]
    pub until: Option<Time>,
}

impl Selection {
    pub fn read(&self, flag: Option<&Path>) -> anyhow::Result<(Policy, Journal, Vec<Boot>)> {
        let policy = load_policy(flag)?.policy;
        if let Some(name) = self.pool.as_ref().filter(|name| policy.pool(name).is_none()) {
            return Err(BadInput::no_pool(name).into());
        }
        let journal = open_journal(&policy.state_dir)?;
        let mut boots =
            journal.boots(self.since.unwrap_or(Time::EPOCH), self.until.unwrap_or(Time::NEVER))?;
        boots.retain(|boot| self.includes(&boot.pool));
        Ok((policy, journal, boots))
    }

    pub fn includes(&self, pool: &str) -> bool {
        self.pool.as_ref().is_none_or(|wanted| wanted == pool)
    }
}

pub fn parse_since(text: &str) -> Result<Time, String> {
    let midnight = || Time::parse(&format!("{text}T00:00:00Z"));
    Time::parse(text)
        .or_else(midnight)
        .map_or_else(|| text.parse::<Span>().map(|span| Time::now() - span), Ok)
}

pub fn open_journal(state_dir: &Path) -> anyhow::Result<Journal> {
    Journal::open_read_only(state_dir).with_context(|| {
        format!("cannot read the journal in {}; start the service, or try sudo", state_dir.display())
    })
}
