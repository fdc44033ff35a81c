//! A plan for people: its answer in a sentence, its tables and its caveats.

use std::collections::BTreeMap;

use super::candidate::{cents, cheapest};
use super::grid::{Grid, Shape, reservation_name};
use super::{Candidate, Plan};
use crate::policy::commitment::Term;
use crate::report::html::{number, usd};
use crate::sim::Summary;
use crate::sim::summary::rough;

const MOST_ROWS: usize = 12;
const HOURS_A_YEAR: f64 = 8760.0;
const SHAPE: [&str; 7] = ["Reserve", "Commit", "Static", "Dynamic", "Idle", "Cost", "p95 wait"];

pub struct Table {
    pub title: String,
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

fn nodes(count: u32) -> String {
    format!("{count} node{}", if count == 1 { "" } else { "s" })
}

impl Candidate {
    fn cells(&self) -> Vec<String> {
        let shape = &self.shape;
        let counts = [shape.reserve, self.commit, shape.node_count_static, shape.node_count_dynamic_max];
        let rest = [shape.idle_timeout.clone(), usd(self.cost_usd.total), rough(self.wait_s.p95)];
        counts.iter().map(u32::to_string).chain(rest).collect()
    }

    /// Such as `reserve 10, commit 0, …, p95 wait 2m`.
    pub fn describe(&self) -> String {
        let pairs =
            SHAPE.iter().zip(self.cells()).map(|(name, cell)| format!("{} {cell}", name.to_lowercase()));
        pairs.collect::<Vec<_>>().join(", ")
    }

    fn verdict(&self) -> &'static str {
        match (self.complete, self.meets_target) {
            (false, _) => "leaves jobs undone",
            (true, false) => "misses the target",
            (true, true) => "",
        }
    }

    fn purchase(&self, grid: &Grid) -> String {
        let length = ["one year", "three years"][self.term as usize];
        let reserve = grid.search.reserve.as_ref().map(|_| match self.shape.reserve {
            0 => "reserve nothing".to_owned(),
            count => format!("reserve {}", nodes(count)),
        });
        let commit = grid.searches_commit.then(|| match self.commit {
            0 => "commit to nothing".to_owned(),
            count => format!("commit to {} for {length}", nodes(count)),
        });
        let counts = (grid.search.statics.is_some() || grid.search.dynamic_max.is_some()).then(|| {
            format!(
                "keep {} static with up to {} more",
                nodes(self.shape.node_count_static),
                self.shape.node_count_dynamic_max
            )
        });
        let idle = (!grid.search.idle_timeouts.is_empty())
            .then(|| format!("set the idle timeout to {}", self.shape.idle_timeout));
        let mut steps: Vec<_> = [reserve, commit, counts, idle].into_iter().flatten().collect();
        let last = steps.pop().unwrap_or_default();
        if steps.is_empty() { last } else { format!("{} and {last}", steps.join(", ")) }
    }
}

impl Plan {
    pub(super) fn put_in_words(&mut self, grid: &Grid, runs: &[&Summary]) {
        self.answer = self.in_a_sentence(grid);
        self.notes = self.caveats(grid, runs);
        let priced = Term::ALL.into_iter().filter_map(|term| Some((term, grid.commitment_price(term)?)));
        for (term, price) in priced.filter(|_| grid.searches_commit) {
            let source = grid.commitment_price_source(term);
            let line = format!("Price: {} commitment, {price:.4} USD an hour ({source}).", term.adjective());
            self.assumptions.insert(self.assumptions.len() - 1, line);
        }
        self.assumptions.retain(|line| {
            !(grid.searches_commit
                && line.starts_with("Held:")
                && line.contains(&format!(" of {},", self.pool)))
        });
        self.assumptions.push(match self.growth {
            1.0 => "Demand: assumed to go on as in these jobs.".to_owned(),
            growth => {
                format!("Demand: assumed to be {growth} times these jobs, with the same peaks and lulls.")
            }
        });
    }

    fn in_a_sentence(&self, grid: &Grid) -> String {
        let Some(best) = &self.best else {
            return match (&self.closest, self.max_p95_wait_s) {
                (Some(closest), Some(target)) => format!(
                    "No candidate meets the target of {} for 95% of jobs; the closest takes {} and costs {}.",
                    rough(target),
                    rough(closest.wait_s.p95),
                    usd(closest.cost_usd.total)
                ),
                _ => {
                    "No candidate finishes every job; check the counts, and the cloud file's stock and quota."
                        .into()
                }
            };
        };
        let change = self.present.as_ref().map(|present| best.cost_usd.total / present.cost_usd.total - 1.0);
        let against = match change.filter(|change| change.is_finite()) {
            Some(change) if change.abs() < 0.0005 => ", as under the present policy".to_owned(),
            Some(change) => {
                let way = if change < 0.0 { "less" } else { "more" };
                format!(", {:.1}% {way} than under the present policy", change.abs() * 100.0)
            }
            None => String::new(),
        };
        let period = match self.period_s / 86_400.0 {
            ..2.0 => rough(self.period_s),
            days => format!("{} days", number(days, 0)),
        };
        let demand =
            if self.growth == 1.0 { String::new() } else { format!(" at {} times the demand", self.growth) };
        format!(
            "For pool {}{demand}, {}: {period} of jobs then cost {}{against}, and 95% of them start within {}.",
            self.pool,
            best.purchase(grid),
            usd(best.cost_usd.total),
            rough(best.wait_s.p95)
        )
    }

    fn caveats(&self, grid: &Grid, runs: &[&Summary]) -> Vec<String> {
        let mut notes = Vec::new();
        let size = |shape: &Shape| shape.node_count_static + shape.node_count_dynamic_max;
        let grown = self.best.as_ref().map(|best| size(&best.shape)).filter(|new| *new > size(&grid.present));
        notes.extend(
            grown.map(|new| format!("The pool grows from {} to {}.", size(&grid.present), nodes(new))),
        );
        if self.availability_only {
            notes.push(
                "At these prices a reservation saves nothing by itself: it buys availability only.".into(),
            );
        }
        let undone = self.candidates.iter().filter(|one| !one.complete).count();
        if undone > 0 {
            notes.push(format!("{undone} of the candidates are ruled out, because some jobs did not fit them or never finished."));
        }
        let most =
            |count: fn(&Summary) -> u64| runs.iter().map(|run| count(run)).max().filter(|most| *most > 0);
        notes.extend(
            most(Summary::too_large).map(|count| {
                format!("Jobs too large for every candidate, and left out of the costs: {count}.")
            }),
        );
        notes.extend(
            most(|run| run.failed)
                .map(|count| format!("Jobs that lost a node and could not be requeued: up to {count}.")),
        );
        let Some(best) = &self.best else { return notes };
        if self.max_p95_wait_s.is_none() && self.candidates.iter().any(|one| one.wait_s.p95 < best.wait_s.p95)
        {
            notes.push("No wait target was given, so the cheapest won; --max-p95-wait sets one.".into());
        }
        for (flag, counts, chosen) in [
            ("reserve", &grid.search.reserve, best.shape.reserve),
            ("commit", &grid.search.commit, best.commit),
        ] {
            if counts.as_ref().is_some_and(|counts| counts.0.len() > 1 && counts.0.last() == Some(&chosen)) {
                notes.push(format!(
                    "The best --{flag} is the largest that was tried, so a larger one may be better."
                ));
            }
        }
        if let Some(price) = grid.commitment_price(best.term).filter(|_| best.commit > 0) {
            let owed = price * f64::from(best.commit) * HOURS_A_YEAR * [1.0, 3.0][best.term as usize];
            notes.push(format!("The commitment comes to {} over its term, used or not. It is a discount, and holds no capacity.", usd(owed)));
        }
        if let Some(rung) =
            grid.reservation.as_ref().filter(|_| grid.search.reserve.is_some() && best.shape.reserve > 0)
        {
            let (name, count) = (reservation_name(rung), best.shape.reserve);
            notes.push(format!(
                "The policy needs reservation {name} to hold {count} of {}; ebbtide does not buy it.",
                rung.machine_type
            ));
        }
        if (best.commit > 0 || best.shape.reserve > 0) && self.period_s < 90.0 * 86_400.0 {
            notes.push("These jobs span less than three months, so they show no season.".into());
        }
        notes.push(match self.lower_bound_usd.zip(self.above_lower_bound) {
            Some((bound, above)) => format!(
                "With perfect foresight, running these jobs at the same times would cost at least {}; the plan is {:.1}% above that lower bound.",
                usd(bound),
                above * 100.0
            ),
            None => "There is no lower bound, because the pool shares a partition or costs nothing.".into(),
        });
        notes
    }

    /// The quickest first.
    pub fn frontier(&self) -> Vec<&Candidate> {
        let mut frontier: Vec<_> = self.candidates.iter().filter(|one| one.frontier).collect();
        frontier.sort_by_key(|one| -cents(one));
        frontier
    }

    /// For each kind of purchase that was searched: its name, and each size with its best candidate.
    pub fn by_size(&self) -> Vec<(&'static str, Vec<(u32, &Candidate)>)> {
        let sizes = |size: fn(&Candidate) -> u32| {
            let mut groups: BTreeMap<u32, Vec<&Candidate>> = BTreeMap::new();
            self.candidates.iter().for_each(|one| groups.entry(size(one)).or_default().push(one));
            let pick = |(size, group): (u32, Vec<_>)| {
                let among = |wanted: fn(&&Candidate) -> bool| cheapest(group.iter().copied().filter(wanted));
                Some((size, among(|one| one.meets_target).or(among(|one| one.complete)).or(among(|_| true))?))
            };
            groups.into_iter().filter_map(pick).collect::<Vec<_>>()
        };
        let mut kinds =
            vec![("reservation", sizes(|one| one.shape.reserve)), ("commitment", sizes(|one| one.commit))];
        kinds.retain(|(_, sizes)| sizes.len() > 1);
        kinds
    }

    pub fn is_best(&self, one: &Candidate) -> bool {
        self.best
            .as_ref()
            .is_some_and(|best| (&best.shape, best.commit, best.term) == (&one.shape, one.commit, one.term))
    }

    /// An even sample, with both ends and the best.
    fn listing(&self, title: String, all: &[&Candidate]) -> Table {
        let step = all.len().div_ceil(MOST_ROWS);
        let shown = all
            .iter()
            .enumerate()
            .filter(|(at, one)| at % step == 0 || at + 1 == all.len() || self.is_best(one));
        let row = |(_, one): (usize, &&Candidate)| {
            [one.cells(), vec![if self.is_best(one) { "best" } else { one.verdict() }.into()]].concat()
        };
        Table { title, header: [&SHAPE[..], &[""]].concat(), rows: shown.map(row).collect() }
    }

    pub fn tables(&self) -> Vec<Table> {
        let mut tables = vec![self.listing("The frontier of cost against wait".into(), &self.frontier())];
        for (kind, sizes) in self.by_size() {
            let all: Vec<_> = sizes.iter().map(|(_, one)| *one).collect();
            tables.push(self.listing(format!("The best at each size of {kind}"), &all));
        }
        let term = |one: &Candidate| [vec![one.term.adjective().to_owned()], one.cells()].concat();
        let title = "Each term, if demand lasts that long (--term chooses)".into();
        let rows = self.terms.iter().filter(|_| self.terms.len() > 1).map(term).collect();
        tables.push(Table { title, header: [&["Term"], &SHAPE[..]].concat(), rows });
        let level = |row: &super::Sensitivity| {
            let (chosen, best) = (&row.chosen, row.best.as_ref());
            let own = [format!("{}×", row.growth), usd(chosen.cost_usd.total), rough(chosen.wait_s.p95)];
            let regret = best
                .filter(|_| chosen.meets_target)
                .map(|best| usd(chosen.cost_usd.total - best.cost_usd.total));
            let instead = best.map_or("none nearby meets the target".into(), Candidate::describe);
            own.into_iter().chain([regret.unwrap_or(chosen.verdict().into()), instead]).collect()
        };
        let header = vec!["Demand", "This plan", "p95 wait", "Regret", "The best nearby"];
        tables.push(Table {
            title: "If demand is different".into(),
            header,
            rows: self.sensitivity.iter().map(level).collect(),
        });
        tables.retain(|table| !table.rows.is_empty());
        tables
    }
}
