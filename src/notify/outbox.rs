//! What has yet to be sent, and what has been told already. It is kept in a file, and so outlives a restart.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Notice;
use crate::policy::notify::{Channel, Destination};
use crate::time::{Span, Time};

const VERSION: u32 = 1;
/// For each destination.
const MAX_WAITING: usize = 1000;
const MAX_REMEMBERED: usize = 100_000;
const MAX_TRIES: u32 = 16;
const LONGEST_PAUSE: Span = Span::from_mins(15);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Outbox {
    version: u32,
    /// Oldest first.
    waiting: Vec<Letter>,
    /// The digest of each fact, with the time until which it is no news.
    told: BTreeMap<u64, Time>,
}

#[derive(Serialize, Deserialize)]
struct Letter {
    to: Channel,
    notice: Notice,
    tries: u32,
    due: Time,
}

impl Outbox {
    pub fn load(file: &Path) -> Outbox {
        let read = std::fs::read(file).ok().map(|bytes| serde_json::from_slice::<Outbox>(&bytes));
        match read {
            Some(Ok(outbox)) if outbox.version == VERSION => return outbox,
            Some(_) => {
                tracing::warn!("cannot use {}, so a notification may be lost or repeated", file.display())
            }
            None => {}
        }
        Outbox { version: VERSION, ..Outbox::default() }
    }

    pub fn save(&self, file: &Path) -> std::io::Result<()> {
        crate::store::write_atomically(file, &serde_json::to_string(self)?)
    }

    /// Queues what is news, with one notice for all nodes that share it.
    pub fn take(&mut self, now: Time, destinations: &[Destination], notices: Vec<Notice>) {
        self.waiting.retain(|letter| destinations.iter().any(|each| each.channel == letter.to));
        self.told.retain(|_, until| *until > now);
        let (mut news, mut places) = (Vec::<Notice>::new(), BTreeMap::new());
        for mut notice in notices {
            let (fact, until) = (digest(&notice), now + no_news_for(&notice.kind));
            let mut is_news = |node: &str| {
                let key = fact ^ u64::from(crc32c::crc32c(node.as_bytes()));
                !self.told.contains_key(&key) && self.told.insert(key, until).is_none()
            };
            let whole_pool = notice.nodes.is_empty() && is_news("");
            notice.nodes.retain(|node| is_news(node));
            if whole_pool || !notice.nodes.is_empty() {
                let place = *places.entry(fact).or_insert(news.len());
                match news.get_mut(place) {
                    Some(same) => same.nodes.append(&mut notice.nodes),
                    None => news.push(notice),
                }
            }
        }
        while self.told.len() > MAX_REMEMBERED {
            self.told.pop_first();
        }
        destinations.iter().for_each(|destination| self.queue(now, destination, &news));
    }

    fn queue(&mut self, now: Time, Destination { channel, kinds, .. }: &Destination, news: &[Notice]) {
        let wanted = news.iter().filter(|notice| {
            kinds.contains(&notice.kind) && (!channel.addresses_owner() || notice.addressee().is_some())
        });
        let letter =
            |notice: &Notice| Letter { to: channel.clone(), notice: notice.clone(), tries: 0, due: now };
        self.waiting.extend(wanted.map(letter));
        let excess =
            self.waiting.iter().filter(|letter| letter.to == *channel).count().saturating_sub(MAX_WAITING);
        if excess > 0 {
            tracing::warn!(
                "over {MAX_WAITING} notifications wait for {channel}, so the oldest {excess} are dropped"
            );
            self.waiting.extract_if(.., |letter| letter.to == *channel).take(excess).for_each(drop);
        }
    }

    /// What is to be sent next, and when. One that keeps failing holds up no other.
    pub fn next_for(&self, channel: &Channel) -> Option<(Time, &Notice)> {
        let letters = self.waiting.iter().filter(|letter| letter.to == *channel);
        letters.min_by_key(|letter| letter.due).map(|letter| (letter.due, &letter.notice))
    }

    pub fn delivered(&mut self, channel: &Channel, id: &str) {
        self.waiting.retain(|letter| letter.to != *channel || letter.notice.id != id);
    }

    /// Returns whether it will be tried again. Nothing goes to the channel for `rest`.
    pub fn failed(&mut self, now: Time, channel: &Channel, id: &str, rest: Span) -> bool {
        let mut again = false;
        for letter in self.waiting.iter_mut().filter(|letter| letter.to == *channel) {
            if letter.notice.id == id {
                letter.due = now + Span::from_secs(1 << letter.tries.min(MAX_TRIES)).min(LONGEST_PAUSE);
                letter.tries += 1;
                again = letter.tries < MAX_TRIES;
            }
            if rest > Span::ZERO {
                letter.due = letter.due.max(now + rest);
            }
        }
        self.waiting.retain(|letter| letter.tries < MAX_TRIES);
        again
    }
}

/// A restarted service finds what is still ahead again. Anything else may really happen twice.
fn no_news_for(kind: &str) -> Span {
    Span::from_hours(if ["maintenance_announced", "job_at_risk"].contains(&kind) { 90 * 24 } else { 1 })
}

/// It is stored, so it uses no hash that may change between releases.
fn digest(Notice { kind, pool, jobs, reason, .. }: &Notice) -> u64 {
    let bytes = serde_json::json!([kind, pool, jobs, reason]).to_string().into_bytes();
    let backwards: Vec<u8> = bytes.iter().rev().copied().collect();
    u64::from(crc32c::crc32c(&bytes)) << 32 | u64::from(crc32c::crc32c(&backwards))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::notify::Format;

    const START: Time = Time::from_secs(1_000_000);

    fn to(argument: &str, kind: &str) -> [Destination; 1] {
        let channel = Channel::Command(vec!["/bin/mail".into(), argument.into()]);
        [Destination { channel, format: Format::Text, kinds: vec![kind.into()] }]
    }

    fn notice(kind: &str, reason: &str, nodes: &[&str]) -> Notice {
        Notice { nodes: nodes.iter().map(|&node| node.into()).collect(), ..Notice::new("c", kind, reason) }
    }

    fn send_all(outbox: &mut Outbox, [Destination { channel, .. }]: &[Destination; 1]) -> Vec<String> {
        let send = || {
            let notice = outbox.next_for(channel)?.1.clone();
            outbox.delivered(channel, &notice.id);
            Some(format!("{} {}", notice.reason, notice.nodes.join(",")))
        };
        std::iter::from_fn(send).collect()
    }

    #[test]
    fn nodes_share_a_notice_and_a_restart_repeats_none() {
        const KIND: &str = "maintenance_announced";
        let (ops, directory) = (to("ops", KIND), tempfile::tempdir().unwrap());
        let file = directory.path().join("outbox");
        let mut outbox = Outbox::load(&file);
        let unwanted = notice("breaker_open", "x", &[]);
        outbox.take(START, &ops, vec![notice(KIND, "May", &["a"]), unwanted, notice(KIND, "May", &["b"])]);
        outbox.save(&file).unwrap();
        let mut outbox = Outbox::load(&file);
        let again = vec![notice(KIND, "May", &["a", "b", "c"]), notice(KIND, "June", &["a"])];
        outbox.take(START + Span::from_hours(72), &ops, again);
        assert_eq!(send_all(&mut outbox, &ops), ["May a,b", "May c", "June a"]);
    }

    #[test]
    fn a_breaker_that_trips_again_the_next_day_is_news() {
        let (ops, mut outbox) = (to("ops", "breaker_open"), Outbox::default());
        for minutes in [0, 30, 24 * 60] {
            outbox.take(START + Span::from_mins(minutes), &ops, vec![notice("breaker_open", "x", &[])]);
        }
        assert_eq!(send_all(&mut outbox, &ops).len(), 2);
    }

    #[test]
    fn the_queue_and_the_retries_are_bounded_and_only_owners_get_their_own_mail() {
        let (owners, mut outbox) = (to("{user}", "job_at_risk"), Outbox::default());
        let owned =
            |job| Notice { user: Some("ana".into()), ..notice("job_at_risk", &format!("{job}"), &[]) };
        let flood = (0..MAX_WAITING + 5).map(owned).chain([notice("job_at_risk", "nobody's", &[])]);
        outbox.take(START, &owners, flood.collect());
        let (channel, mut now, mut tries) = (&owners[0].channel, START, 1);
        let first = outbox.next_for(channel).unwrap().1.clone();
        assert!(first.reason == "5" && outbox.failed(now, channel, &first.id, Span::ZERO));
        assert_eq!(outbox.next_for(channel).unwrap().1.reason, "6");
        outbox.waiting.truncate(1);
        while let Some((due, _)) = outbox.next_for(channel) {
            (now, tries) = (due, tries + 1);
            outbox.failed(now, channel, &first.id, Span::ZERO);
        }
        assert_eq!((tries, (now - START).secs() / 60), (MAX_TRIES, 92));
    }
}
