//! The keys for a pool's maintenance and repairs, and for settings that follow the week.

use super::pool::NODES;
use super::{DAY, SECOND};
use crate::policy::agent::SIGNALS;
use crate::policy::key::declare;
use crate::policy::kinds::*;
use crate::policy::upkeep::{NodeShare, Response, Share};
use crate::policy::week::{parse_days, parse_hours};
use crate::time::Span;

pub(super) const WEEK_ENTRIES: usize = 64;
const DAYS: Text = Text(|text| parse_days(text).is_some(), "write days like \"mon-fri\" or \"sat,sun\"");
const HOURS: Text =
    Text(|text| parse_hours(text).is_some(), "write whole hours like \"8-18\", or \"22-6\" for a night");

declare! {
    Maintenance {
        /// How a notice is met. "ahead" fences the window and lets idle nodes go early, "fence" only fences it,
        /// "drain" takes no job from the notice on, "toolkit" only books three hours, and "none" only waits.
        response: Choice<Response> = Choice::of(&Response::ALL, Response::name), default Response::Ahead;
        /// When early starts, rollouts and `max_age` may take a node. By default they always may.
        hours: List<Section<Hours>> = List(WEEK_ENTRIES, section());
        /// The signal for a job that a window will cut short. It kills a job that does not trap it.
        signal: Signal = Signal(&SIGNALS);
        /// How long before the window a job gets the signal.
        signal_lead: Duration = Duration(SECOND, DAY), default Span::from_mins(15);
        /// How long before the window a job is requeued.
        requeue_lead: Duration = Duration(SECOND, DAY), default Span::from_mins(2);
    }

    Repair {
        /// Whether the host of a failing reserved node is reported to Google.
        report_faulty: Flag = Flag, default false;
        /// How many nodes must fail their health checks before none is replaced: a count, or a percentage of
        /// those that are static or up.
        alarm_at: NodeShare = NodeShare, default Share::Percent(25);
    }

    /// An entry of `maintenance.hours`.
    Hours {
        /// The days on which the entry holds, like "mon-fri" or "sat,sun".
        days: Text = DAYS, default "mon-sun";
        /// The whole hours in which the entry holds, like "8-18", or "22-6" for a night.
        hours: Text = HOURS, default "0-24";
    }

    /// An entry of `min_idle`.
    Spares {
        /// The number of spare nodes. Where entries overlap, the highest holds.
        count: Count = NODES, required "2";
        /// The days on which the entry holds, like "mon-fri" or "sat,sun".
        days: Text = DAYS, default "mon-sun";
        /// The whole hours in which the entry holds, like "8-18", or "22-6" for a night.
        hours: Text = HOURS, default "0-24";
    }
}
