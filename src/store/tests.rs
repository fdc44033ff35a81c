//! The journal on a real file.

use std::fs;
use std::os::unix::fs::FileExt;

use super::database::path;
use super::jobs::Hit;
use super::journal::{Batch, Intent, Journal, Query};
use super::spool::Hook;
use crate::report::Entry;
use crate::report::cost::ReservationCharge;
use crate::time::{Span, Time};

fn entry(at: i64, node: &str, job: u32) -> Entry {
    let (kind, reason) = ("failed".into(), "it's \"gone\"; DROP TABLE events".into());
    let (at, nodes, jobs) = (Time::from_secs(at), vec![node.into()], vec![job]);
    Entry { at, kind, pool: None, nodes, jobs, reason, attempt: None }
}

fn batch(entries: impl IntoIterator<Item = Entry>) -> Batch {
    Batch { entries: entries.into_iter().collect(), ..Batch::default() }
}

fn with_term(mut batch: Batch, start: i64, end: Option<i64>) -> Batch {
    let (start, end) = (Time::from_secs(start), end.map(Time::from_secs));
    batch.records.put(&ReservationCharge {
        zone: None,
        reservation: None,
        pool: "a".into(),
        price: None,
        coverable: false,
        size: 1,
        start,
        end,
    });
    batch
}

fn times(journal: &Journal, query: Query) -> Vec<i64> {
    let query = Query { limit: if query.limit == 0 { 9999 } else { query.limit }, ..query };
    journal.events(&query).unwrap().iter().map(|entry| entry.at.secs()).collect()
}

fn terms(journal: &Journal) -> Vec<i64> {
    journal
        .lasting::<ReservationCharge>(&(Time::EPOCH..Time::NEVER))
        .unwrap()
        .iter()
        .map(|term| term.start.secs())
        .collect()
}

fn pragma(journal: &Journal, statement: &str) {
    journal.read(|connection| Ok(connection.execute_batch(&format!("PRAGMA {statement}"))?)).unwrap();
}

#[test]
fn events_are_found_by_node_job_and_time_after_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let entries = [entry(1, "c-a-1", 7), entry(2, "c-a-10", 7), entry(3, "c-a-1", 8)];
    Journal::open(dir.path()).unwrap().write(batch(entries.clone())).unwrap();
    let (journal, all) = (Journal::open(dir.path()).unwrap(), Query { limit: 9, ..Query::default() });
    assert_eq!(journal.events(&all).unwrap(), entries);
    assert_eq!(times(&journal, Query { node: Some("c-a-1".into()), ..all.clone() }), [1, 3]);
    assert_eq!(times(&journal, Query { node: Some("c-a-1".into()), job: Some(7), ..all.clone() }), [1]);
    assert_eq!(times(&journal, Query { since: Some(Time::from_secs(2)), ..all.clone() }), [2, 3]);
    assert_eq!(times(&journal, Query { limit: 1, ..all }), [3]);
}

#[test]
fn a_journal_damaged_from_the_start_is_kept_as_it_was_and_a_newer_one_is_refused() {
    let (dir, rubbish) =
        (tempfile::tempdir().unwrap(), "not a database, but long enough to be taken for one");
    fs::write(path(dir.path()), rubbish).unwrap();
    let mut journal = Journal::open(dir.path()).unwrap();
    assert_eq!(fs::read_to_string(&journal.take_set_aside()[0]).unwrap(), rubbish);
    pragma(&journal, "user_version = 2");
    drop(journal);
    for opened in [Journal::open(dir.path()), Journal::open_read_only(dir.path())] {
        assert!(format!("{:#}", opened.err().unwrap()).contains("newer release"));
    }
}

#[test]
fn damage_that_a_read_or_a_write_finds_later_loses_no_new_entry() {
    for reads_first in [true, false] {
        let dir = tempfile::tempdir().unwrap();
        let mut journal = Journal::open(dir.path()).unwrap();
        journal.write(batch((0..500).map(|at| entry(at, "c-a-1", 7)))).unwrap();
        drop(journal);
        // The first three pages hold the schema and the intents, which are read at start.
        let file = fs::OpenOptions::new().write(true).open(path(dir.path())).unwrap();
        file.write_all_at(&vec![0xff; file.metadata().unwrap().len() as usize - 2 * 4096], 2 * 4096).unwrap();
        let damaged = fs::read(path(dir.path())).unwrap();
        let mut journal = Journal::open(dir.path()).unwrap();
        assert!(journal.take_set_aside().is_empty());
        assert!(!reads_first || journal.events(&Query { limit: 1, ..Query::default() }).is_err());
        journal.write(batch([entry(900, "c-a-1", 7)])).unwrap();
        assert_eq!(times(&journal, Query::default()), [900]);
        assert!(fs::read(&journal.take_set_aside()[0]).unwrap() == damaged);
    }
}

#[test]
fn a_hook_is_stored_apart_from_its_words_and_the_first_releases_are_migrated() {
    let dir = tempfile::tempdir().unwrap();
    let hook = |at, reason: &str| Entry { kind: "hook".into(), reason: reason.into(), ..entry(at, "n", 1) };
    let mut journal = Journal::open(dir.path()).unwrap();
    let words = ["Slurm ran ebbtide-resume", "Slurm ran ebbtide-suspend", "Slurm ran ebbtide-resume-fail"];
    journal.write(batch((1..).zip(words).map(|(at, words)| hook(at, words)))).unwrap();
    journal.read(|connection| Ok(connection.execute_batch("DROP TABLE event_hooks")?)).unwrap();
    drop(journal);

    let mut journal = Journal::open(dir.path()).unwrap();
    journal.write(Batch { hooks: vec![(0, Hook::Suspend)], ..batch([hook(4, "any words")]) }).unwrap();
    let found = journal.events_with_hooks(&Query { limit: 9, ..Query::default() }).unwrap();
    let hooks: Vec<_> = found.into_iter().map(|(_, hook)| hook).collect();
    assert_eq!(hooks, [Some(Hook::Resume), Some(Hook::Suspend), None, Some(Hook::Suspend)]);
}

#[test]
fn a_write_that_begins_by_reading_waits_for_a_lock_that_is_held_briefly() {
    let dir = tempfile::tempdir().unwrap();
    let mut journal = Journal::open(dir.path()).unwrap();
    journal.write(batch([entry(1, "c-a-1", 7)])).unwrap();
    let other = rusqlite::Connection::open(path(dir.path())).unwrap();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    std::thread::spawn(move || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        drop(other);
    });
    let hit = Hit { at: Time::from_secs(1), kind: "failed".into(), nodes: "c-a-1".into(), jobs: [8].into() };
    journal.write(Batch { hits: vec![hit], ..Batch::default() }).unwrap();
    assert_eq!(times(&journal, Query { job: Some(8), ..Query::default() }), [1]);
}

#[test]
fn records_wait_for_room_on_the_disk() {
    let dir = tempfile::tempdir().unwrap();
    let mut journal = Journal::open(dir.path()).unwrap();
    pragma(&journal, "max_page_count = 1");
    assert!(journal.write(with_term(batch((0..500).map(|at| entry(at, "c-a-1", 7))), 5, Some(6))).is_err());
    pragma(&journal, "max_page_count = 1000");
    let deadline = Time::now() + Span::from_mins(1);
    while terms(&journal).is_empty() && Time::now() < deadline {
        std::thread::sleep(std::time::Duration::from_millis(100));
        journal.write(Batch::default()).unwrap();
    }
    assert_eq!((terms(&journal), journal.take_set_aside().len()), (vec![5], 0));
}

#[test]
fn the_end_of_a_request_waits_for_room_too() {
    let dir = tempfile::tempdir().unwrap();
    let mut journal = Journal::open(dir.path()).unwrap();
    let (capacity, sent_at) = (crate::machines::Capacity::Spot, Time::EPOCH);
    let intent =
        |serial| Intent { provider: None, serial, nodes: Vec::new(), zone: "z".into(), capacity, sent_at };
    journal.write(Batch { opened: vec![intent(1), intent(2)], ..Batch::default() }).unwrap();
    pragma(&journal, "max_page_count = 1");
    let large = batch((0..500).map(|at| entry(at, "c-a-1", 7)));
    assert!(journal.write(Batch { closed: vec![1, 2], ..large }).is_err());
    pragma(&journal, "max_page_count = 1000");
    journal.write(Batch { opened: vec![intent(2)], ..Batch::default() }).unwrap();
    assert_eq!(journal.intents().unwrap(), [intent(2)]);
}

#[test]
fn pruning_takes_old_history_with_its_links_and_leaves_what_has_not_ended() {
    let dir = tempfile::tempdir().unwrap();
    let mut journal = Journal::open(dir.path()).unwrap();
    let events = batch((0..1202).map(|at| entry(at, "c-a-1", 7)));
    journal.write(with_term(with_term(with_term(events, 1, Some(9)), 2, Some(1300)), 3, None)).unwrap();
    while journal.prune(Time::from_secs(1200)).unwrap() {}
    assert_eq!((times(&journal, Query::default()), terms(&journal)), (vec![1200, 1201], vec![2, 3]));
    let links = "SELECT (SELECT count(*) FROM event_nodes) + (SELECT count(*) FROM event_jobs)";
    assert_eq!(
        journal.read(|connection| Ok(connection.query_row(links, [], |row| row.get::<_, i64>(0))?)).unwrap(),
        4
    );
}

#[test]
fn a_nodes_events_are_found_in_order_across_eras() {
    let dir = tempfile::tempdir().unwrap();
    let mut journal = Journal::open(dir.path()).unwrap();
    let event = |at: i64| entry(at, if at % 3000 == 0 { "rare" } else { "common" }, 1);
    journal.write(batch((0..=9000).map(event))).unwrap();
    let of_node = Query { node: Some("rare".into()), ..Query::default() };
    assert_eq!(times(&journal, of_node.clone()), [0, 3000, 6000, 9000]);
    assert_eq!(times(&journal, Query { limit: 2, ..of_node.clone() }), [6000, 9000]);
    assert_eq!(times(&journal, Query { job: Some(1), ..of_node }), [0, 3000, 6000, 9000]);
}
