//! A pool's `min_idle`: how many spare nodes to keep warm, by weekday and hour.

use jiff::tz::TimeZone;

use super::keys::{self, Spares};
use super::kinds::Bounded;
use super::table::Table;
use super::week::Weekly;

/// A count, or a list of `{ count, days, hours }`.
pub(super) fn read(pool: &mut Table<'_, keys::Pool>, pool_size: u32, zone: &TimeZone) -> Option<Weekly> {
    let value = pool.get(keys::Pool::min_idle)?;
    let counts = if value.is_list() {
        Weekly::read(&value.second(), zone, |entry| {
            let count = entry.read(Spares::count.at_most(pool_size)).unwrap_or(0);
            (count, entry.read(Spares::days), entry.read(Spares::hours))
        })
    } else {
        let mut count = value.first();
        count.kind = count.kind.at_most(pool_size);
        Weekly::constant(count.read()?)
    };
    (!counts.is_zero()).then_some(counts)
}

#[cfg(test)]
mod tests {
    use crate::policy::Policy;

    use crate::time::Time;

    #[test]
    fn windows_follow_the_sites_clock_and_a_night_runs_into_the_next_day() {
        let text = "version = 1\ncluster = 'c'\ntimezone = 'Asia/Kolkata'\ncloud.project = 'p'\n[pool.a]\n\
            machine_type = 'n2-standard-2'\ninstance_template = 't'\nzones = ['a-b-c']\nnode_count_dynamic_max = 9\n\
            min_idle = [{ count = 1, days = 'sun', hours = '22-6' }, { count = 4, days = 'mon-fri', hours = '8-18' }]";
        let spares = Policy::parse("p".as_ref(), text).unwrap().policy.pools[0].min_idle.clone().unwrap();
        let monday = |clock: &str| Time::parse(&format!("2026-12-21T{clock}:00+05:30")).unwrap();
        assert_eq!(
            ["05:59", "06:00", "08:00", "17:59", "18:00"].map(|clock| spares.at(monday(clock)).0),
            [1, 0, 4, 4, 0]
        );
        assert_eq!(spares.at(monday("07:10")).1, monday("08:00"));
        assert!(Policy::parse("p".as_ref(), &text.replace("8-18", "8:30-18")).is_err());
    }
}
