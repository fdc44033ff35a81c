//! Paging, filtering and aggregation, the same for every collection.
//!
//! Items come oldest first and a token is the last id seen, so no item that lasts is missed or repeated.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::call::{Call, url};
use super::errors::{Problem, Reply};
use super::filter::Filter;
use super::wire::{Object, Wanted};
use crate::names::bare_name;
use crate::world::Scope;

const MAX_PAGE_SIZE: u32 = 500;

pub struct Row<T> {
    pub id: u64,
    pub scope: Scope,
    pub item: T,
}

pub struct Page {
    pub items: Vec<(Scope, Value)>,
    pub next: Option<String>,
}

impl Call<'_> {
    fn is_aggregated(&self) -> bool {
        self.path.split('/').nth(2) == Some("aggregated")
    }

    /// A plain or an aggregated list, as the path asks. `kind` is that of one item.
    pub fn list<T>(
        &self,
        kind: &str,
        rows: impl Iterator<Item = Row<T>>,
        view: impl Fn(&T, Wanted) -> Value,
    ) -> Reply {
        let mut reply = Object::new(None);
        let page = if self.is_aggregated() {
            let collection = bare_name(self.path);
            let rows = rows.filter(
                |row| !matches!(row.scope, Scope::Zone(zone) if !self.world.reachable(self.now, zone)),
            );
            let mut page = self.page(&["items", "*", collection], rows, view)?;
            self.aggregate(collection, std::mem::take(&mut page.items), &mut reply)?;
            reply.put("kind", || format!("compute#{kind}AggregatedList"));
            page
        } else {
            reply.put("kind", || format!("compute#{kind}List"));
            self.page(&["items"], rows.filter(|row| row.scope == self.scope), view)?
        };
        let items: Vec<_> = page.items.into_iter().map(|(_, item)| item).collect();
        reply.put("items", || (!items.is_empty()).then_some(items)).put("nextPageToken", || page.next);
        Ok(reply.put("id", || self.path).put("selfLink", || url(self.path)).done())
    }

    /// `place` is where the items go in the reply, for the sake of the `fields` mask.
    pub fn page<T>(
        &self,
        place: &[&str],
        rows: impl Iterator<Item = Row<T>>,
        view: impl Fn(&T, Wanted) -> Value,
    ) -> Result<Page, Problem> {
        let filter = self.parameter("filter").map(Filter::parse).transpose()?;
        let (size, newest_first) = (self.page_size()?, self.newest_first(filter.is_some())?);
        let position = |id: u64| if newest_first { u64::MAX - id } else { id };
        let after = self.parameter("pageToken").map(|token| {
            let position = token.strip_prefix("after-").and_then(|number| number.parse::<u64>().ok());
            position.ok_or_else(|| Problem::invalid("pageToken", token, "The page token is invalid."))
        });
        if after.is_none() && self.world.faults().empty_pages {
            return Ok(Page { items: Vec::new(), next: Some("after-0".into()) });
        }
        let after = after.transpose()?.unwrap_or(0);
        let mut rows: Vec<_> = rows.filter(|row| position(row.id) > after).collect();
        rows.sort_by_key(|row| position(row.id));

        let read = filter.as_ref().map(Filter::fields);
        let admitted = |row: &&Row<T>| {
            filter.as_ref().is_none_or(|filter| filter.admits(&view(&row.item, read.as_deref())))
        };
        let rows: Vec<_> = rows.iter().filter(admitted).take(size + 1).collect();
        let wanted = self.mask.as_ref().and_then(|mask| mask.fields_at(place));
        Ok(Page {
            items: rows
                .iter()
                .take(size)
                .map(|row| (row.scope, view(&row.item, wanted.as_deref())))
                .collect(),
            next: (rows.len() > size).then(|| format!("after-{}", position(rows[size - 1].id))),
        })
    }

    fn page_size(&self) -> Result<usize, Problem> {
        let text = self.parameter("maxResults").unwrap_or("0");
        let asked = match text.parse() {
            Ok(0) => MAX_PAGE_SIZE,
            Ok(size @ 1..=MAX_PAGE_SIZE) => size,
            _ => return Err(Problem::invalid("maxResults", text, "Must be between 0 and 500.")),
        };
        Ok(self.world.limits().page_size.map_or(asked, |limit| asked.min(limit.get())) as usize)
    }

    fn newest_first(&self, filtered: bool) -> Result<bool, Problem> {
        match self.parameter("orderBy") {
            None => Ok(false),
            Some(order) if filtered && !self.is_aggregated() => Err(Problem::invalid(
                "orderBy",
                order,
                "Specifying both a list filter and sort order is not currently supported.",
            )),
            Some("creationTimestamp desc") => Ok(true),
            Some(order) => Err(Problem::invalid(
                "orderBy",
                order,
                "The emulator sorts only by 'creationTimestamp desc'.",
            )),
        }
    }

    fn aggregate(
        &self,
        collection: &str,
        items: Vec<(Scope, Value)>,
        reply: &mut Object,
    ) -> Result<(), Problem> {
        let mut found = BTreeMap::<String, Vec<Value>>::new();
        for (scope, item) in items {
            found.entry(self.scope_path(scope)).or_default().push(item);
        }
        let keyed = |items: Vec<Value>| Object::new(None).put(collection, || items).done();
        let mut scopes: serde_json::Map<_, _> =
            found.into_iter().map(|(scope, items)| (scope, keyed(items))).collect();
        let mut unreachable = Vec::new();
        let zonal = !matches!(collection, "instanceTemplates" | "resourcePolicies");
        for zone in self.world.zones().filter(|_| zonal) {
            let scope = self.scope_path(Scope::Zone(zone));
            let (code, message) = if self.world.reachable(self.now, zone) {
                ("NO_RESULTS_ON_PAGE", format!("There are no results for scope '{scope}' on this page."))
            } else {
                unreachable.push(scope.clone());
                ("UNREACHABLE", format!("The scope '{scope}' could not be reached."))
            };
            let warning =
                json!({"code": code, "message": message, "data": [{"key": "scope", "value": scope}]});
            scopes.entry(scope).or_insert(json!({"warning": warning}));
        }
        if !unreachable.is_empty() && self.parameter("returnPartialSuccess") != Some("true") {
            return Err(Problem::injected(503));
        }
        reply
            .put("items", || scopes)
            .put("unreachables", || (!unreachable.is_empty()).then_some(unreachable));
        Ok(())
    }
}
