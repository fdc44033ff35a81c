//! Host maintenance: reading its notice in every known shape, starting it early, and reporting a faulty host.

use std::time::Duration;

use serde_json::{Value, json};
use uuid::Uuid;

use super::Client;
use super::api::Call;
use crate::provider::{Failure, Maintenance};
use crate::time::{Span, Time};

/// How long a window is taken to last if its notice gives no end.
const ASSUMED_LENGTH: Span = Span::from_hours(4);
/// The operation may last as long as the maintenance. One that has not failed by now has been taken.
const REFUSED_WITHIN: Duration = Duration::from_secs(60);
const MAX_DESCRIPTION_CHARS: usize = 500;

/// `None` if there is no notice, or if it gives no time that can be read.
pub(super) fn read(notice: &Value, now: Time) -> Option<Maintenance> {
    // The API writes camelCase, and the metadata server snake_case.
    let field = |name: &str| {
        let mut fields = notice.as_object().into_iter().flatten();
        let found = fields.find(|(key, _)| key.replace('_', "").eq_ignore_ascii_case(name));
        found.map_or(&Value::Null, |(_, value)| value)
    };
    let time = |value: &Value| value.as_str().and_then(Time::parse);
    let (older, ongoing) = (field("startTimeWindow"), field("maintenanceStatus") == "ONGOING");
    let latest = time(field("latestWindowStartTime")).or(time(&older["latest"]));
    // Whole hours, so that the window does not seem to move at every listing.
    let this_hour = Time::from_secs(now.secs() - now.secs() % 3600);
    let starts = time(field("windowStartTime"))
        .or(time(&older["earliest"]))
        .or(latest)
        .or(ongoing.then_some(this_hour))?;
    let ends = time(field("windowEndTime")).filter(|&ends| ends > starts);
    Some(Maintenance {
        starts,
        ends: ends.unwrap_or(latest.unwrap_or(starts).max(starts) + ASSUMED_LENGTH),
        can_reschedule: !ongoing && (field("canReschedule") == true || field("canReschedule") == "true"),
        ongoing,
    })
}

impl Client {
    /// Starts the VM's announced maintenance now. Returns when Google has taken the order.
    pub async fn perform_maintenance(&self, zone: &str, name: &str) -> Result<(), Failure> {
        let call = Call::post(self.instance_path(zone, name) + "/performMaintenance", Uuid::new_v4());
        let operation = self.begin(&call).await?;
        Ok(tokio::time::timeout(REFUSED_WITHIN, self.watch(&call, operation)).await.unwrap_or(Ok(()))?)
    }

    /// Has Google take the VM's host for repair, which wipes its Local SSD. Returns when Google has dealt with
    /// the report, which takes 10 to 12 minutes. The VM runs until then, and stops afterwards.
    pub async fn report_faulty(&self, zone: &str, name: &str, description: &str) -> Result<(), Failure> {
        let description: String = description.chars().take(MAX_DESCRIPTION_CHARS).collect();
        let reason = json!({"behavior": "BEHAVIOR_UNSPECIFIED", "description": description});
        let body = json!({"disruptionSchedule": "IMMEDIATE", "faultReasons": [reason]});
        // Never asked twice: by then the VM may be on a sound host.
        let call = Call::post(self.instance_path(zone, name) + "/reportHostAsFaulty", Uuid::new_v4());
        Ok(self.perform(call.body(&body)).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(hour: u32) -> Time {
        Time::parse(&text(hour)).unwrap()
    }

    fn text(hour: u32) -> String {
        format!("2026-03-01T{hour:02}:00:00-07:00")
    }

    #[test]
    fn a_notice_is_read_in_every_shape() {
        let window = |starts, ends, can_reschedule, ongoing| {
            Some(Maintenance { starts: at(starts), ends: at(ends), can_reschedule, ongoing })
        };
        let cases = [
            (
                json!({"windowStartTime": text(2), "windowEndTime": text(5), "canReschedule": true}),
                window(2, 5, true, false),
            ),
            (
                json!({"window_start_time": text(2), "window_end_time": text(5), "can_reschedule": "true"}),
                window(2, 5, true, false),
            ),
            (
                json!({"startTimeWindow": {"earliest": text(2), "latest": text(3)}}),
                window(2, 7, false, false),
            ),
            (json!({"latestWindowStartTime": text(3), "windowEndTime": text(1)}), window(3, 7, false, false)),
            (json!({"maintenanceStatus": "ONGOING", "canReschedule": true}), window(9, 13, false, true)),
            (json!({"windowStartTime": 7, "startTimeWindow": "soon"}), None),
            (json!({}), None),
            (json!("NONE"), None),
        ];
        for (notice, expected) in cases {
            assert_eq!(read(&notice, at(9) + Span::from_mins(20)), expected, "{notice}");
        }
    }
}
