//! Google's error bodies. One [`Problem`] has both forms: refusing a call, and failing an operation.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::call::Call;
use super::wire::PROJECT_NUMBER;
use crate::world::{Kind, Refusal, Scope};

const STOCKOUT: &str = "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS";
pub type Reply = Result<Value, Problem>;

/// Users' text is cut to this length where an error quotes it.
const MAX_QUOTED: usize = 200;

#[derive(Debug)]
pub struct Problem {
    pub status: u16,
    /// As a refusal spells it.
    pub reason: Cow<'static, str>,
    /// As an operation spells it.
    code: Cow<'static, str>,
    pub message: String,
    /// An object with `errorInfo` or `quotaInfo`, or null.
    detail: Value,
}

impl Problem {
    pub fn new(status: u16, reason: &'static str, message: String) -> Problem {
        Problem { status, reason: reason.into(), code: "INVALID_USAGE".into(), message, detail: Value::Null }
    }

    /// One whose `code` is spelt alike in both forms.
    pub fn worded(status: u16, code: &str, message: &str, detail: Option<&str>) -> Problem {
        let code = Cow::<str>::Owned(code.to_owned());
        let problem =
            Problem { status, reason: code.clone(), code, message: message.into(), detail: Value::Null };
        match detail {
            Some(detail) => problem.info(detail, json!({})),
            None => problem,
        }
    }

    fn code(self, code: &'static str) -> Problem {
        Problem { code: code.into(), ..self }
    }

    fn info(self, reason: &str, metadata: Value) -> Problem {
        let detail = json!({"errorInfo": {"reason": reason, "domain": "compute.googleapis.com", "metadatas": metadata}});
        Problem { detail, ..self }
    }

    pub fn invalid(field: &str, value: &str, why: &str) -> Problem {
        let message = format!("Invalid value for field '{field}': '{value:.MAX_QUOTED$}'. {why}");
        Problem::new(400, "invalid", message).code("INVALID_FIELD_VALUE")
    }

    /// A zone that is short refuses a bulk call in words of its own, and with no details.
    pub fn of_bulk_call(self) -> Problem {
        let message = "Zone does not currently have sufficient capacity for the requested resources.";
        if self.code == STOCKOUT { Problem::new(503, "insufficientCapacity", message.into()) } else { self }
    }

    pub fn required(field: &str) -> Problem {
        Problem::new(400, "required", format!("Required field '{field}' not specified"))
    }

    pub fn not_found(path: &str) -> Problem {
        Problem::new(404, "notFound", format!("The resource '{path}' was not found"))
            .code("RESOURCE_NOT_FOUND")
    }

    pub fn no_token() -> Problem {
        let message = "Request is missing required authentication credential. Expected OAuth 2 access token.";
        Problem::new(401, "required", message.into())
    }

    pub fn rate(region: &str, writes: bool, limit: u32) -> Problem {
        let (title, metric) =
            if writes { ("Write", "writes_per_region") } else { ("Read", "reads_per_region") };
        let message = format!(
            "Quota exceeded for quota metric '{title} requests' and limit '{title} requests per minute per region' \
             of service 'compute.googleapis.com' for consumer 'project_number:{PROJECT_NUMBER}'."
        );
        let metric = format!("compute.googleapis.com/{metric}");
        let metadata =
            json!({"quota_metric": metric, "quota_location": region, "quota_limit_value": limit.to_string()});
        Problem::new(403, "rateLimitExceeded", message).info("RATE_LIMIT_EXCEEDED", metadata)
    }

    /// The usual body for a bare status.
    pub fn injected(status: u16) -> Problem {
        let (reason, message) = match status {
            401 => (
                "authError",
                "Request had invalid authentication credentials. Expected OAuth 2 access token.",
            ),
            403 => ("forbidden", "The caller does not have permission."),
            404 => ("notFound", "The resource was not found."),
            409 => ("alreadyExists", "The resource already exists."),
            429 => ("rateLimitExceeded", "Rate Limit Exceeded"),
            500 => ("internalError", "Internal error. Please try again or contact Google Support."),
            501.. => ("backendError", "The service is currently unavailable."),
            _ => ("badRequest", "The request is invalid."),
        };
        Problem::new(status, reason, message.into()).code("INTERNAL_ERROR")
    }

    pub fn body(&self) -> Value {
        let domain = if matches!(&*self.reason, "rateLimitExceeded" | "quotaExceeded") {
            "usageLimits"
        } else {
            "global"
        };
        let errors = json!([{"message": self.message, "domain": domain, "reason": self.reason}]);
        let mut error = json!({"code": self.status, "message": self.message, "errors": errors});
        if let Some(info) = self.detail.get("errorInfo") {
            error["details"] = json!([{
                "@type": "type.googleapis.com/google.rpc.ErrorInfo",
                "reason": info["reason"],
                "domain": info["domain"],
                "metadata": info["metadatas"],
            }]);
        }
        json!({"error": error})
    }

    /// An entry of an operation's `error.errors`.
    pub fn entry(&self) -> Value {
        let mut entry = json!({"code": self.code, "message": self.message});
        if !self.detail.is_null() {
            entry["errorDetails"] = json!([self.detail]);
        }
        entry
    }
}

impl Call<'_> {
    pub fn describe(&self, scope: Scope, refusal: Refusal) -> Problem {
        let text = |name| self.world.text(name);
        let about = |status, reason, kind, name, predicate: &str| {
            Problem::new(
                status,
                reason,
                format!("The resource '{}' {predicate}", self.resource_path(scope, kind, name)),
            )
        };
        let unmet = |message| Problem::new(400, "conditionNotMet", message).code("CONDITION_NOT_MET");
        let reservation = |name| self.resource_path(scope, Kind::Reservation, name);
        match refusal {
            Refusal::Unavailable => Problem::injected(503),
            Refusal::TooManyOperations => {
                Problem::new(403, "rateLimitExceeded", "Rate Limit Exceeded".into())
                    .info("CONCURRENT_OPERATIONS_QUOTA_EXCEEDED", json!({"location": self.scope_path(scope)}))
            }
            Refusal::Exists(kind, name) => {
                about(409, "alreadyExists", kind, name, "already exists").code("RESOURCE_ALREADY_EXISTS")
            }
            Refusal::NotFound(kind, name) => Problem::not_found(&self.resource_path(scope, kind, name)),
            Refusal::NotReady(kind, name) => {
                about(400, "resourceNotReady", kind, name, "is not ready").code("RESOURCE_NOT_READY")
            }
            Refusal::InUse(kind, name) => about(
                400,
                "resourceInUseByAnotherResource",
                kind,
                name,
                "is already being used by another resource",
            )
            .code("RESOURCE_IN_USE_BY_ANOTHER_RESOURCE"),
            Refusal::Forbidden(kind, name) => {
                let path = self.resource_path(scope, kind, name);
                Problem::new(
                    403,
                    "forbidden",
                    format!("Required 'compute.reservations.get' permission for '{path}'"),
                )
            }
            Refusal::Invalid { field, why } => Problem::invalid(&format!("resource.{field}"), "", why),
            Refusal::Stockout(zone, machine_type) | Refusal::WaitExpired(zone, machine_type) => {
                let (zone, machine_type) =
                    (self.world.zone_name(zone), self.world.machine_type_name(machine_type));
                let message = format!(
                    "The zone 'projects/{}/zones/{zone}' does not have enough resources available to fulfill the \
                     request.  '(resource type:compute)'.",
                    self.project
                );
                let metadata = json!({"zone": zone, "vmType": machine_type, "zonesAvailable": ""});
                Problem::new(503, STOCKOUT, message).code(STOCKOUT).info("resource_availability", metadata)
            }
            Refusal::Quota { metric, region, limit } => {
                let (metric, region) = (text(metric), text(region));
                let message = format!("Quota '{metric}' exceeded.  Limit: {limit}.0 in region {region}.");
                let detail = json!({"quotaInfo": {
                    "metricName": format!("compute.googleapis.com/{}", metric.to_lowercase()),
                    "limitName": format!("{}-per-project-region", metric.replace('_', "-")),
                    "limit": limit,
                    "dimensions": {"region": region},
                }});
                Problem { detail, ..Problem::new(403, "quotaExceeded", message).code("QUOTA_EXCEEDED") }
            }
            Refusal::ReservationFull(name) => unmet(format!(
                "Specified reservation '{}' does not have available resources for the request.",
                reservation(name)
            )),
            Refusal::ReservationDegraded(name) => {
                let message =
                    format!("The resource '{}' cannot hold this many instances.", reservation(name));
                Problem::worded(503, "GCE_STOCKOUT", &message, None)
            }
            Refusal::Scripted { status, code, message, detail } => {
                Problem::worded(status, text(code), text(message), detail.map(text))
            }
            Refusal::ReservationEarly(name) => unmet(format!(
                "Cannot use reservation '{}', it requires the reservation to be in READY state.",
                reservation(name)
            )),
            Refusal::ReservationMissing(name) => {
                let why = format!("Specified reservations [{}] do not exist.", text(name));
                Problem::invalid("resource.reservationAffinity", text(name), &why)
            }
            Refusal::ReservationMismatch(name) => {
                let why = format!("No available resources in specified reservations [{}].", text(name));
                Problem::invalid("resource.reservationAffinity", text(name), &why)
            }
            Refusal::Cancelled => {
                Problem::new(400, "badRequest", "The operation was canceled by the user.".into())
                    .code("OPERATION_CANCELED_BY_USER")
            }
        }
    }
}
