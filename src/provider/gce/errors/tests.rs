//! Google's errors, as replies and as the ends of operations.

use serde_json::json;

use super::*;

fn immediate(status: u16, reason: &str, message: &str, details: Value) -> ApiError {
    let errors = json!([{"message": message, "domain": "global", "reason": reason}]);
    let body = json!({"error": {"code": status, "message": message, "errors": errors, "details": details}});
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
        (503, "ZONE_RESOURCE_POOL_EXHAUSTED", "ZONE_RESOURCE_POOL_EXHAUSTED", "m", Kind::Stockout, Stockout),
        (
            503,
            "RESOURCE_POOL_EXHAUSTED",
            "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS",
            "m",
            Kind::Stockout,
            Stockout,
        ),
        (403, "quotaExceeded", "QUOTA_EXCEEDED", "Quota 'CPUS' exceeded.", Kind::Quota, Quota),
        (403, "rateLimitExceeded", "RATE_LIMIT_EXCEEDED", "Quota exceeded for", Kind::Throttled, Unavailable),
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
        (503, "IP_SPACE_EXHAUSTED", "IP_SPACE_EXHAUSTED_WITH_DETAILS", "m", Kind::Quota, Quota),
        (503, "insufficientCapacity", "INSUFFICIENT_CAPACITY", "m", Kind::Stockout, Stockout),
        (403, "forbidden", "PERMISSIONS_ERROR", "m", Kind::Denied, Config),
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

#[test]
fn a_code_that_only_resembles_a_shortage_or_an_expiry_is_not_one() {
    for code in
        ["HIGH_AVAILABILITY_UNMET", "LICENSE_EXPIRED", "TIMEOUT", "LAYOUT_INFEASIBLE", "SOMETHING_NEW"]
    {
        for status in [0, 400, 403, 404, 503] {
            let error = deferred(status, json!([{"code": code, "message": "of 'zones/z/instances/n'"}]));
            let Failure { class, message, extent } = error.into_final().into();
            assert_eq!((class, extent), (FailureClass::Config, Extent::Location), "{code} {status}");
            assert_eq!(*message, format!("{code}: of 'zones/z/instances/n'"));
        }
    }
}
