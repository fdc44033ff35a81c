//! Every error of the API, immediate or deferred, sorted once into a [`Kind`].

use serde::Deserialize;
use serde_json::Value;

use crate::net::chain;
use crate::provider::{Extent, Failure, FailureClass};

const MAX_MESSAGE_CHARS: usize = 300;
const DEGRADED_CODES: [&str; 3] = ["GCE_STOCKOUT", "INFEASIBLE", "QUOTA_ERROR"];

// Whole codes, without case or underscores.
const STOCKOUT_CODES: &[&str] = &[
    "insufficientcapacity",
    "poolcapacityinsufficient",
    "requestexceedscapacity",
    "resourceavailability",
    "cpuavailability",
    "memoryavailability",
    "localssdavailability",
    "gpuavailability",
    "configurationavailability",
    "gcestockout",
    "infeasible",
    "queuinginfeasiblenocapacity",
    // The zone has no flex-start queue for this machine.
    "aggregatereservationnotexist",
];

// Parts of messages, in lower case.
const STOCKOUT_WORDS: &[&str] = &[
    "resource_pool_exhausted",
    "does not have enough resources available",
    "does not currently have sufficient capacity",
    "failed to start due to preemption",
    "could not provision queued instances",
];
const FULL_RESERVATION_WORDS: &[&str] = &[
    "does not have available resources",
    "does not have sufficient capacity",
    "ready state",
    "are fully consumed",
];
const MISSING_RESERVATION_WORDS: &[&str] =
    &["could not find the given reservation", "no automatic reservation matching"];

// Parts of messages, as Google writes them.
const ONE_ZONE_WORDS: &[&str] = &[
    "does not exist in zone",
    "is not found or access is unauthorized",
    "only allows resource creation in location",
];
const GLOBAL_QUOTA_WORDS: &[&str] = &["_ALL_REGIONS", " globally"];

/// Of several errors for one request, the kind listed first is the cause. Mistakes lead, so that
/// they never pass for a shortage and send a job to more expensive capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Denied,
    Invalid,
    ReservationMissing,
    NotFound,
    Quota,
    ReservationFull,
    Stockout,
    Exists,
    /// The resource is not ready, or is in use.
    Busy,
    /// A rate or concurrency limit.
    Throttled,
    Unauthenticated,
    /// The request was not sent.
    Unreachable,
    /// A 5xx, or a reply that was lost or garbled: the request may have been taken.
    Server,
    /// A refusal that we do not know.
    Refused,
    /// A bulk create made too few VMs, and does not say why.
    TooFew,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ApiError {
    pub kind: Kind,
    pub message: String,
    /// The mutation may have had an effect.
    pub doubtful: bool,
    /// Google gives this code for a degraded reservation, as well as for what its kind says.
    pub may_be_degraded: bool,
    /// We know neither its code nor its words, so its kind rests on the HTTP status alone.
    pub unfamiliar: bool,
}

/// The `error` of a reply, an operation or a resize request.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Errors {
    message: String,
    errors: Vec<Entry>,
    details: Vec<Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry {
    code: String,
    reason: String,
    message: String,
    error_details: Vec<Value>,
}

impl ApiError {
    pub fn new(kind: Kind, message: impl AsRef<str>) -> ApiError {
        let words = message.as_ref().split(|c: char| c.is_whitespace() || c.is_control());
        let mut message = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
        if let Some((end, _)) = message.char_indices().nth(MAX_MESSAGE_CHARS) {
            message.replace_range(end.., "...");
        }
        ApiError { kind, message, doubtful: false, may_be_degraded: false, unfamiliar: false }
    }

    pub fn transport(error: reqwest::Error) -> ApiError {
        let kind = if error.is_connect() || error.is_builder() { Kind::Unreachable } else { Kind::Server };
        ApiError::new(kind, format!("no answer from Compute Engine: {}", chain(&error.without_url())))
    }

    pub fn immediate(status: u16, body: &[u8]) -> ApiError {
        #[derive(Deserialize)]
        struct Reply {
            error: Errors,
        }
        match serde_json::from_slice::<Reply>(body) {
            Ok(reply) => reply.error.cause(status),
            // A proxy's 404 or 403 says nothing about the resource.
            Err(_) => {
                let kind = match status {
                    401 => Kind::Unauthenticated,
                    429 => Kind::Throttled,
                    408 | 500.. => Kind::Server,
                    _ => Kind::Unreachable,
                };
                ApiError::new(kind, format!("HTTP {status} from something other than Compute Engine's API"))
            }
        }
    }

    /// The same call may well succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, Kind::Throttled | Kind::Unauthenticated | Kind::Unreachable | Kind::Server)
    }

    /// What the error means for a request that targets a reservation.
    pub fn in_reservation(self) -> ApiError {
        ApiError { kind: if self.may_be_degraded { Kind::ReservationFull } else { self.kind }, ..self }
    }

    /// The error as the last word on a request. One that we do not know is then no outage, whatever its status.
    pub fn into_final(self) -> ApiError {
        match self.kind {
            Kind::Server if self.unfamiliar => ApiError { kind: Kind::Refused, doubtful: false, ..self },
            _ => self,
        }
    }

    pub fn in_doubt(self) -> ApiError {
        ApiError { doubtful: true, ..self }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Failure {
        let class = match error.kind {
            _ if error.doubtful => FailureClass::Unknown,
            Kind::NotFound if error.message.contains("/reservations/") => FailureClass::ReservationMissing,
            // The new VM has vanished, as when it is preempted while it is being made.
            Kind::NotFound if !error.unfamiliar && error.message.contains("/instances/") => {
                FailureClass::Stockout
            }
            Kind::Denied | Kind::Invalid | Kind::NotFound | Kind::Refused => FailureClass::Config,
            Kind::ReservationMissing => FailureClass::ReservationMissing,
            Kind::Quota => FailureClass::Quota,
            Kind::ReservationFull => FailureClass::ReservationFull,
            Kind::Stockout | Kind::TooFew => FailureClass::Stockout,
            // Only a look at the VM shows that a name is taken. Otherwise the clash will pass.
            Kind::Exists
            | Kind::Busy
            | Kind::Throttled
            | Kind::Unauthenticated
            | Kind::Unreachable
            | Kind::Server => FailureClass::Unavailable,
        };
        let says_any = |all: &[&str]| all.iter().any(|words| error.message.contains(words));
        let extent = match class {
            FailureClass::Config if error.unfamiliar || error.kind == Kind::Refused => Extent::Location,
            FailureClass::Config if says_any(ONE_ZONE_WORDS) => Extent::Location,
            FailureClass::Quota if says_any(GLOBAL_QUOTA_WORDS) => Extent::Everywhere,
            _ => Extent::OfClass,
        };
        Failure { extent, ..Failure::new(class, error.message) }
    }
}

impl Errors {
    /// `status` is the HTTP status of the reply or the operation, or zero if there is none.
    pub fn cause(&self, status: u16) -> ApiError {
        let classify = |entry: &Entry| {
            let details: Vec<&Value> = entry.error_details.iter().chain(&self.details).collect();
            let code = format!("{}{}", entry.code, entry.reason);
            let texts = [&entry.message, &self.message, &code];
            let message = texts.into_iter().find(|text| !text.is_empty());
            let mut message = message.cloned().unwrap_or_else(|| format!("HTTP {status} with no message"));
            let known = kind_of(&code, &message, &details, status);
            let (kind, unfamiliar) =
                (known.unwrap_or(kind_of_status(status)), known.is_none() && !code.is_empty());
            if unfamiliar && kind != Kind::Throttled && message != code {
                message = format!("{code}: {message}");
            }
            // Google's usual words are "Quota 'C2_CPUS' exceeded".
            if kind == Kind::Quota
                && !message.contains("Quota '")
                && let Some(name) = details.iter().find_map(|detail| quota_name(detail))
            {
                message = format!("{name}: {message}");
            }
            ApiError {
                may_be_degraded: DEGRADED_CODES.contains(&code.as_str()),
                unfamiliar,
                ..ApiError::new(kind, message)
            }
        };
        let cause = self.errors.iter().map(classify).min_by_key(|error| error.kind);
        cause.unwrap_or_else(|| classify(&Entry::default()))
    }
}

fn quota_name(detail: &Value) -> Option<&str> {
    let places = [
        "/quotaInfo/metricName",
        "/quotaInfo/limitName",
        "/metadata/quota_metric",
        "/metadatas/quota_metric",
        "/metadatas/quotaMetric",
    ];
    places.iter().find_map(|place| detail.pointer(place)?.as_str())
}

fn kind_of(code: &str, message: &str, details: &[&Value], status: u16) -> Option<Kind> {
    // An immediate `quotaExceeded` is a deferred `QUOTA_EXCEEDED`.
    let reasons =
        details.iter().filter_map(|detail| detail.get("errorInfo").unwrap_or(detail)["reason"].as_str());
    let codes: Vec<String> = reasons.chain([code]).map(|code| code.replace('_', "").to_lowercase()).collect();
    let coded = |parts: &[&str]| codes.iter().any(|code| parts.iter().any(|part| code.contains(part)));
    let message = message.to_lowercase();
    let says = |words: &str| message.contains(words);
    let says_any = |all: &[&str]| all.iter().any(|words| says(words));

    // A shortage buys dearer capacity, so a code that only resembles one is not taken for one.
    let is_stockout =
        |code: &String| code.contains("resourcepoolexhausted") || STOCKOUT_CODES.contains(&&**code);

    Some(if coded(&["ratelimitexceeded", "operationrateexceeded", "concurrentoperations"]) {
        Kind::Throttled
    } else if says("no available resources in specified reservation") {
        // The VM's shape does not match the reservation's.
        Kind::Invalid
    } else if says("reservation") && says_any(FULL_RESERVATION_WORDS) {
        Kind::ReservationFull
    } else if (says("specified reservation") && says("not exist")) || says_any(MISSING_RESERVATION_WORDS) {
        Kind::ReservationMissing
    } else if codes.iter().any(is_stockout) || says_any(STOCKOUT_WORDS) {
        Kind::Stockout
    } else if coded(&["quotaexceeded", "quotaerror", "ipspaceexhausted"]) {
        // A full subnet, like a quota, concerns a whole region and may still have room for a smaller request.
        Kind::Quota
    } else if coded(&["mincountnotreached"]) {
        if status == 400 { Kind::Refused } else { Kind::TooFew }
    } else if coded(&["alreadyexists"]) {
        Kind::Exists
    } else if coded(&["notready", "inusebyanother"])
        || says_any(&["' is not ready", "is already being used by"])
    {
        Kind::Busy
    } else if coded(&["notfound"]) {
        Kind::NotFound
    } else if status == 401 {
        Kind::Unauthenticated
    } else if coded(&["permission", "forbidden", "accessdenied"]) {
        Kind::Denied
    } else if coded(&[
        "conditionnotmet",
        "invalid",
        "unsupported",
        "badrequest",
        "required",
        "fieldsizetoolarge",
    ]) {
        Kind::Invalid
    } else if coded(&["internalerror", "backenderror", "serviceunavailable", "deadlineexceeded"]) {
        Kind::Server
    } else if coded(&["canceledbyuser"]) {
        // Ends the insert of a queued VM that is withdrawn.
        Kind::Refused
    } else {
        return None;
    })
}

fn kind_of_status(status: u16) -> Kind {
    match status {
        403 => Kind::Denied,
        404 => Kind::NotFound,
        409 => Kind::Exists,
        429 => Kind::Throttled,
        408 | 500.. => Kind::Server,
        _ => Kind::Refused,
    }
}

#[cfg(test)]
mod tests;
