//! Lists, page by page. A page that fails fails all of it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Client;
use super::api::Call;
use super::errors::{ApiError, Kind};
use crate::names::bare_name;

/// A million resources.
const MAX_PAGES: usize = 2000;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page<Items> {
    items: Option<Items>,
    next_page_token: Option<String>,
    #[serde(default)]
    unreachables: Vec<String>,
}

/// One zone's or region's part of an aggregated list.
#[derive(Deserialize)]
struct Scoped<T> {
    #[serde(alias = "instances", alias = "instanceGroupManagers", alias = "resourcePolicies")]
    resources: Option<Vec<T>>,
    warning: Option<Warning>,
}

#[derive(Deserialize)]
struct Warning {
    code: Option<String>,
}

pub(super) struct Aggregate<T> {
    /// Each resource with its scope: `zones/Z` or `regions/R`.
    pub resources: Vec<(String, T)>,
    /// Bare names of zones and regions.
    pub unreachable: Vec<String>,
}

impl Client {
    async fn each_page<Items: DeserializeOwned>(
        &self,
        call: Call,
        mut take: impl FnMut(Page<Items>),
    ) -> Result<(), ApiError> {
        let mut next = call.clone();
        for _ in 0..MAX_PAGES {
            let mut page: Page<Items> = self.send(&next).await?;
            let token = page.next_page_token.take().filter(|token| !token.is_empty());
            take(page);
            let Some(token) = token else { return Ok(()) };
            next = call.clone().with("pageToken", token);
        }
        Err(ApiError::new(Kind::Server, format!("{} is over the limit of {MAX_PAGES} pages", call.path)))
    }

    /// Every page of a list, with only `fields` of each item.
    pub(super) async fn list_all<T: DeserializeOwned>(
        &self,
        call: Call,
        fields: &str,
    ) -> Result<Vec<T>, ApiError> {
        let (call, mut items) = (call.with("fields", format!("items({fields}),nextPageToken")), Vec::new());
        self.each_page(call, |page: Page<Vec<T>>| items.extend(page.items.into_iter().flatten())).await?;
        Ok(items)
    }

    pub(super) async fn list_everywhere<T: DeserializeOwned>(
        &self,
        collection: &str,
        filter: String,
        fields: &str,
    ) -> Result<Aggregate<T>, ApiError> {
        let mut resources = Vec::new();
        let keep = |scope: &str, item| resources.push((scope.to_owned(), item));
        let unreachable = self.each_everywhere(collection, filter, fields, keep).await?;
        Ok(Aggregate { resources, unreachable })
    }

    /// The same, with only one page in memory. Returns what is unreachable.
    pub(super) async fn each_everywhere<T: DeserializeOwned>(
        &self,
        collection: &str,
        filter: String,
        fields: &str,
        mut take: impl FnMut(&str, T),
    ) -> Result<Vec<String>, ApiError> {
        let fields =
            format!("items/*/{collection}({fields}),items/*/warning/code,unreachables,nextPageToken");
        let call = Call::aggregated(&self.policy.cloud.project, collection)
            .with("filter", filter)
            .with("fields", fields);
        let mut unreachable = Vec::new();
        let take_page = |page: Page<BTreeMap<String, Scoped<T>>>| {
            unreachable.extend(page.unreachables);
            for (scope, scoped) in page.items.into_iter().flatten() {
                scoped.resources.into_iter().flatten().for_each(|item| take(&scope, item));
                if scoped.warning.is_some_and(|warning| warning.code.as_deref() == Some("UNREACHABLE")) {
                    unreachable.push(scope);
                }
            }
        };
        self.each_page(call, take_page).await?;
        Ok(super::sorted(unreachable.iter().map(|scope| bare_name(scope).to_owned())))
    }
}
