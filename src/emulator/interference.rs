//! Faults of the HTTP exchange itself, which tests order through `POST /emulator/events`.
//!
//! A call meets at most one: the oldest that matches it.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::request::Parts;
use serde::{Deserialize, Serialize};

use super::front::Front;
use super::script::{MAX_TEXT_BYTES, Place, Script};
use crate::time::Span;

const MAX_RULES: usize = 1000;
const LONGEST_STALL: Span = Span::from_mins(10);

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
pub enum HttpEvent {
    Fail {
        method: Option<String>,
        path: Option<String>,
        count: Option<u32>,
        status: Option<u16>,
        code: Option<String>,
        message: Option<String>,
        detail: Option<String>,
        #[serde(default, rename = "in")]
        place: Place,
    },
    DropReply {
        method: Option<String>,
        path: Option<String>,
        count: Option<u32>,
        #[serde(default)]
        how: Loss,
    },
    Stall {
        method: Option<String>,
        path: Option<String>,
        count: Option<u32>,
        when: Moment,
        lasts: Option<Span>,
    },
    /// Lets stalled calls go, and withdraws every fault that no call has met yet.
    Release {},
    ExpireTokens {},
}

impl HttpEvent {
    pub const KINDS: [&str; 5] = ["fail", "drop-reply", "stall", "release", "expire-tokens"];
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Loss {
    #[default]
    Cut,
    Unavailable,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Moment {
    Before,
    After,
}

/// The number of releases when it was ordered, its moment and its length.
pub type Stall = (u64, Moment, Span);

#[derive(Clone)]
pub enum Effect {
    Fail(Arc<Script>),
    Lose(Loss),
    Stall(Stall),
}

struct Rule {
    method: Option<String>,
    path: String,
    remaining: u32,
    effect: Effect,
}

#[derive(Serialize)]
pub struct Stalled {
    method: String,
    path: String,
    when: Moment,
}

#[derive(Default)]
pub struct Interference {
    rules: Vec<Rule>,
    releases: u64,
    stalls: u64,
    pub stalled: BTreeMap<u64, Stalled>,
    /// Tokens of an earlier generation have expired.
    pub token_generation: u64,
}

impl Interference {
    pub fn order(&mut self, event: HttpEvent) -> Result<(), String> {
        let (method, path, count, effect) = match event {
            HttpEvent::Fail { status: Some(status @ (..400 | 600..)), .. } => {
                return Err(format!("status {status} is not an error; use 400 to 599"));
            }
            HttpEvent::Fail { method, path, count, status, code, message, detail, place } => {
                if [&code, &message, &detail].into_iter().flatten().any(|text| text.len() > MAX_TEXT_BYTES) {
                    return Err(format!(
                        "code, message and detail may each have {MAX_TEXT_BYTES} bytes; shorten it"
                    ));
                }
                let script = Script { status: status.unwrap_or(503), code, message, detail, place };
                (method, path, count, Effect::Fail(Arc::new(script)))
            }
            HttpEvent::DropReply { method, path, count, how } => (method, path, count, Effect::Lose(how)),
            HttpEvent::Stall { method, path, count, when, lasts } => {
                (method, path, count, Effect::Stall((self.releases, when, lasts.unwrap_or(LONGEST_STALL))))
            }
            HttpEvent::Release {} => {
                self.releases += 1;
                self.rules.clear();
                return Ok(());
            }
            HttpEvent::ExpireTokens {} => {
                self.token_generation += 1;
                return Ok(());
            }
        };
        if self.rules.len() == MAX_RULES {
            return Err(format!("{MAX_RULES} faults are already waiting for a call; send a `release` event"));
        }
        let rule = Rule { method, path: path.unwrap_or_default(), remaining: count.unwrap_or(1), effect };
        self.rules.extend((rule.remaining > 0).then_some(rule));
        Ok(())
    }

    pub fn meet(&mut self, method: &str, path: &str) -> Option<Effect> {
        let index = self.rules.iter().position(|rule| {
            path.contains(&rule.path)
                && rule.method.as_ref().is_none_or(|only| only.eq_ignore_ascii_case(method))
        })?;
        let rule = &mut self.rules[index];
        rule.remaining -= 1;
        Some(if rule.remaining == 0 { self.rules.remove(index).effect } else { rule.effect.clone() })
    }
}

impl Front {
    /// The server drops this future when the client hangs up, so such a call goes no further.
    pub async fn stall(&self, request: &Parts, (releases, when, lasts): Stall) {
        struct Listed<'a>(&'a Front, u64);
        impl Drop for Listed<'_> {
            fn drop(&mut self) {
                self.0.lock().interference.stalled.remove(&self.1);
            }
        }
        let _listed = {
            let interference = &mut self.lock().interference;
            interference.stalls += 1;
            let call = Stalled { method: request.method.to_string(), path: request.uri.path().into(), when };
            interference.stalled.insert(interference.stalls, call);
            Listed(self, interference.stalls)
        };
        self.until(lasts.to_std(), |inner| inner.interference.releases > releases).await;
    }
}
