//! A builder for XML responses.

use std::fmt::Display;
use std::time::{Duration, UNIX_EPOCH};

use quick_xml::escape::escape;

/// A sequence of sibling elements. All text is escaped; element names are not, so they must be trusted.
pub struct Xml(String);

impl Xml {
    pub fn new() -> Self {
        Self(String::new())
    }

    pub fn from_text(text: impl Display) -> Self {
        Self(escape(text.to_string()).into_owned())
    }

    pub fn with_child(self, name: &str, content: Self) -> Self {
        Self(format!("{}<{name}>{}</{name}>", self.0, content.0))
    }

    pub fn with_text(self, name: &str, text: impl Display) -> Self {
        self.with_child(name, Self::from_text(text))
    }

    pub fn with_optional_text(self, name: &str, text: Option<impl Display>) -> Self {
        match text {
            Some(text) => self.with_text(name, text),
            None => self,
        }
    }

    pub fn with_time(self, name: &str, unix_millis: u64) -> Self {
        self.with_text(name, humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(unix_millis)))
    }

    /// Appends the element `name`, with one child element `item_name` for each of `items`.
    pub fn with_list(self, name: &str, item_name: &str, items: impl IntoIterator<Item = Self>) -> Self {
        let children: String = items.into_iter().map(|content| Self::new().with_child(item_name, content).0).collect();
        self.with_child(name, Self(children))
    }

    pub fn into_document(self, root_name: &str, namespace: &str) -> String {
        format!(r#"<?xml version="1.0" encoding="UTF-8"?><{root_name} xmlns="{namespace}">{}</{root_name}>"#, self.0)
    }
}
