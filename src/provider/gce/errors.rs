//! Every error of the API, immediate or deferred, sorted once into a [`Kind`].

use serde::Deserialize;
use serde_json::Value;

use crate::net::chain;
use crate::provider::{Failure, FailureClass};

const MAX_MESSAGE_CHARS: usize = 300;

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
    Expired,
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
    /// A refusal with a code that we do not know.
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
        ApiError { kind, message, doubtful: false }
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

    pub fn in_doubt(self) -> ApiError {
        ApiError { doubtful: true, ..self }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Failure {
        let class = match error.kind {
            _ if error.doubtful => FailureClass::Unknown,
            Kind::NotFound if error.message.contains("/reservations/") => FailureClass::ReservationMissing,
            Kind::Denied | Kind::Invalid | Kind::NotFound | Kind::Refused => FailureClass::Config,
            Kind::ReservationMissing => FailureClass::ReservationMissing,
            Kind::Quota => FailureClass::Quota,
            Kind::ReservationFull => FailureClass::ReservationFull,
            Kind::Stockout | Kind::TooFew => FailureClass::Stockout,
            Kind::Expired => FailureClass::Timeout,
            // Only a look at the VM shows that a name is taken. Otherwise the clash will pass.
            Kind::Exists
            | Kind::Busy
            | Kind::Throttled
            | Kind::Unauthenticated
            | Kind::Unreachable
            | Kind::Server => FailureClass::Unavailable,
        };
        Failure::new(class, error.message)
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
            let kind = kind_of(&code, &message, &details, status);
            // Google's usual words are "Quota 'C2_CPUS' exceeded".
            if kind == Kind::Quota
                && !message.contains("Quota '")
                && let Some(name) = details.iter().find_map(|detail| quota_name(detail))
            {
                message = format!("{name}: {message}");
            }
            ApiError::new(kind, message)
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

fn kind_of(code: &str, message: &str, details: &[&Value], status: u16) -> Kind {
    // An immediate `quotaExceeded` is a deferred `QUOTA_EXCEEDED`.
    let reasons =
        details.iter().filter_map(|detail| detail.get("errorInfo").unwrap_or(detail)["reason"].as_str());
    let codes: Vec<String> = reasons.chain([code]).map(|code| code.replace('_', "").to_lowercase()).collect();
    let coded = |parts: &[&str]| codes.iter().any(|code| parts.iter().any(|part| code.contains(part)));
    let message = message.to_lowercase();
    let says = |words: &str| message.contains(words);

    if coded(&["ratelimitexceeded", "operationrateexceeded", "concurrentoperations"]) {
        Kind::Throttled
    } else if says("no available resources in specified reservation") {
        // The VM's shape does not match the reservation's.
        Kind::Invalid
    } else if says("reservation") && (says("does not have available resources") || says("ready state")) {
        Kind::ReservationFull
    } else if says("specified reservation") && says("not exist") {
        Kind::ReservationMissing
    } else if coded(&["resourcepoolexhausted", "resourceavailability", "diskavailability", "stockout"])
        || says("resource_pool_exhausted")
        || says("does not have enough resources available")
    {
        Kind::Stockout
    } else if coded(&["quotaexceeded"]) {
        Kind::Quota
    } else if coded(&["mincountnotreached"]) {
        if status == 400 { Kind::Refused } else { Kind::TooFew }
    } else if coded(&["alreadyexists"]) {
        Kind::Exists
    } else if coded(&["notready", "inusebyanother"]) {
        Kind::Busy
    } else if coded(&["notfound"]) {
        Kind::NotFound
    } else if status == 401 {
        Kind::Unauthenticated
    } else if coded(&["permission", "forbidden"]) {
        Kind::Denied
    } else if coded(&["ipspaceexhausted", "conditionnotmet", "invalid", "unsupported", "badrequest"]) {
        Kind::Invalid
    } else if coded(&["timeout", "timedout", "expired", "deadline"]) && status != 504 {
        Kind::Expired
    } else if coded(&["internalerror", "backenderror", "serviceunavailable"]) {
        Kind::Server
    } else {
        match status {
            403 => Kind::Denied,
            404 => Kind::NotFound,
            409 => Kind::Exists,
            429 => Kind::Throttled,
            408 | 500.. => Kind::Server,
            _ => Kind::Refused,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn immediate(status: u16, reason: &str, message: &str, details: Value) -> ApiError {
        let errors = json!([{"message": message, "domain": "global", "reason": reason}]);
        let body =
            json!({"error": {"code": status, "message": message, "errors": errors, "details": details}});
        ApiError::immediate(status, body.to_string().as_bytes())
    }

    fn deferred(status: u16, errors: Value) -> ApiError {
        Errors::deserialize(json!({"errors": errors})).unwrap().cause(status)
    }

    #[test]
    fn each_class_is_the_same_whether_immediate_or_deferred() {
        use FailureClass::*;
        let full = "Specified reservation 'r' does not have available resources for the request.";
        let absent = "Specified reservations [r] do not exist.";
        let early = "Cannot use reservation 'r' as it is not in READY state.";
        let shape = "No available resources in specified reservations [r].";
        let cases = [
            (
                503,
                "ZONE_RESOURCE_POOL_EXHAUSTED",
                "ZONE_RESOURCE_POOL_EXHAUSTED",
                "m",
                Kind::Stockout,
                Stockout,
            ),
            (
                503,
                "RESOURCE_POOL_EXHAUSTED",
                "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS",
                "m",
                Kind::Stockout,
                Stockout,
            ),
            (403, "quotaExceeded", "QUOTA_EXCEEDED", "Quota 'CPUS' exceeded.", Kind::Quota, Quota),
            (
                403,
                "rateLimitExceeded",
                "RATE_LIMIT_EXCEEDED",
                "Quota exceeded for",
                Kind::Throttled,
                Unavailable,
            ),
            (429, "other", "RESOURCE_OPERATION_RATE_EXCEEDED", "m", Kind::Throttled, Unavailable),
            (409, "alreadyExists", "RESOURCE_ALREADY_EXISTS", "m", Kind::Exists, Unavailable),
            (404, "notFound", "RESOURCE_NOT_FOUND", "no subnet", Kind::NotFound, Config),
            (
                404,
                "notFound",
                "RESOURCE_NOT_FOUND",
                "'zones/z/reservations/r'",
                Kind::NotFound,
                ReservationMissing,
            ),
            (400, "resourceNotReady", "RESOURCE_NOT_READY", "m", Kind::Busy, Unavailable),
            (
                400,
                "resourceInUseByAnotherResource",
                "RESOURCE_IN_USE_BY_ANOTHER_RESOURCE",
                "m",
                Kind::Busy,
                Unavailable,
            ),
            (400, "invalid", "CONDITION_NOT_MET", full, Kind::ReservationFull, ReservationFull),
            (400, "invalid", "CONDITION_NOT_MET", early, Kind::ReservationFull, ReservationFull),
            (400, "invalid", "CONDITION_NOT_MET", absent, Kind::ReservationMissing, ReservationMissing),
            (400, "invalid", "CONDITION_NOT_MET", shape, Kind::Invalid, Config),
            (412, "conditionNotMet", "CONDITION_NOT_MET", "Constraint violated", Kind::Invalid, Config),
            (503, "IP_SPACE_EXHAUSTED", "IP_SPACE_EXHAUSTED_WITH_DETAILS", "m", Kind::Invalid, Config),
            (403, "forbidden", "PERMISSIONS_ERROR", "m", Kind::Denied, Config),
            (400, "somethingNew", "SOMETHING_NEW", "m", Kind::Refused, Config),
            (401, "authError", "UNAUTHENTICATED", "m", Kind::Unauthenticated, Unavailable),
            (503, "backendError", "INTERNAL_ERROR", "m", Kind::Server, Unavailable),
        ];
        for (status, reason, code, message, kind, class) in cases {
            let both = [
                immediate(status, reason, message, json!([])),
                deferred(status, json!([{"code": code, "message": message}])),
            ];
            for error in both {
                assert_eq!(error.kind, kind, "{code}: {message}");
                assert_eq!(Failure::from(error), Failure::new(class, message), "{code}");
            }
        }
    }

    #[test]
    fn a_detail_outranks_a_vague_reason() {
        let detail =
            |reason: &str| json!([{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason}]);
        assert_eq!(immediate(503, "backendError", "m", detail("resource_availability")).kind, Kind::Stockout);
        let concurrent = detail("CONCURRENT_OPERATIONS_QUOTA_EXCEEDED");
        assert_eq!(immediate(403, "quotaExceeded", "m", concurrent).kind, Kind::Throttled);
    }

    #[test]
    fn a_missed_minimum_yields_to_its_cause_and_a_shortage_to_a_mistake() {
        let missed = json!({"code": "VM_MIN_COUNT_NOT_REACHED", "message": "too few"});
        let stockout = json!({"code": "ZONE_RESOURCE_POOL_EXHAUSTED", "message": "empty"});
        let denied = json!({"code": "PERMISSIONS_ERROR", "message": "denied"});
        assert_eq!(Failure::from(deferred(503, json!([missed]))).class, FailureClass::Stockout);
        assert_eq!(Failure::from(deferred(400, json!([missed]))).class, FailureClass::Config);
        assert_eq!(deferred(503, json!([missed, stockout])).message, "empty");
        assert_eq!(deferred(503, json!([missed, stockout, denied])).message, "denied");
    }

    #[test]
    fn a_long_message_is_one_short_line_that_still_names_the_quota() {
        let details = json!([{"quotaInfo": {"metricName": "compute.googleapis.com/cpus_per_vm_family"}}]);
        let message = "Überschritten\n\t".repeat(100);
        let error =
            deferred(403, json!([{"code": "QUOTA_EXCEEDED", "message": message, "errorDetails": details}]));
        assert!(error.message.starts_with("compute.googleapis.com/cpus_per_vm_family: Überschritten Über"));
        assert_eq!(error.message.chars().count(), MAX_MESSAGE_CHARS + 3);
    }

    #[test]
    fn a_proxy_s_not_found_is_not_a_missing_vm() {
        assert_eq!(ApiError::immediate(404, b"<html>Not Found</html>").kind, Kind::Unreachable);
        assert_eq!(ApiError::immediate(502, b"<html>Bad Gateway</html>").kind, Kind::Server);
    }
}
