//! Parses the parameters of a Query protocol request.

use std::collections::HashMap;
use std::str::FromStr;

use serde::Deserialize;

use crate::group::{Group, ValidationError};

/// A request's parameters.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Query(HashMap<String, String>);

impl Query {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn parse_optional<T: FromStr>(&self, name: &str) -> Result<Option<T>, ValidationError> {
        let Some(text) = self.get(name) else { return Ok(None) };
        text.parse::<T>().map(Some).map_err(|_| ValidationError(format!("Value '{text}' at '{name}' is not valid")))
    }

    pub fn parse_required<T: FromStr>(&self, name: &str) -> Result<T, ValidationError> {
        self.parse_optional(name)?.ok_or_else(|| {
            ValidationError(format!("Value null at '{name}' failed to satisfy constraint: Member must not be null"))
        })
    }

    /// Returns the values of `{prefix}.1`, `{prefix}.2` and so on, up to the first missing number.
    pub fn get_list(&self, prefix: &str) -> Vec<&str> {
        (1..).map_while(|number: u32| self.get(&format!("{prefix}.{number}"))).collect()
    }

    /// Fails if `AutoScalingGroupName` is present and is not the name of `group`.
    pub fn check_group_name(&self, group: &Group) -> Result<(), ValidationError> {
        if let Some(name) = self.get("AutoScalingGroupName")
            && name != group.name
        {
            return Err(ValidationError(format!(
                "AutoScalingGroup name not found - AutoScalingGroup '{name}' not found"
            )));
        }
        Ok(())
    }

    /// Returns the requested page of `items` and the next page's token, which is an index into `items`.
    /// With `short_pages`, the first page is empty and each later page has one item.
    pub fn select_page<T>(
        &self,
        items: Vec<T>,
        size_parameter: &str,
        default_size: usize,
        short_pages: bool,
    ) -> Result<(Vec<T>, Option<usize>), ValidationError> {
        let token: Option<usize> = self.parse_optional("NextToken")?;
        let page_size = if short_pages {
            usize::from(token.is_some())
        } else {
            self.parse_optional::<usize>(size_parameter)?.unwrap_or(default_size).max(1)
        };

        let start_index = token.unwrap_or(0);
        let end_index = start_index.saturating_add(page_size);
        let next_token = (end_index < items.len()).then_some(end_index);
        Ok((items.into_iter().skip(start_index).take(page_size).collect(), next_token))
    }
}
