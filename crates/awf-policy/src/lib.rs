//! Hosts, rules and verdicts, without I/O.
//!
//! Text is parsed once into a [`Rule`] or a [`Target`]. A [`Policy`] then answers three questions,
//! in the order a connection raises them: may this name and port be reached, may the address it
//! resolved to be dialled, and may this request be sent.

#![forbid(unsafe_code)]

mod address;
mod dlp;
mod enterprise;
mod error;
mod glob;
mod host;
mod index;
mod lists;
mod policy;
mod rule;
mod services;
mod url;
mod verdict;
mod warnings;
mod yaml;

pub use address::{AddressClass, AddressRange};
pub use dlp::find_credential;
pub use enterprise::enterprise_rules;
pub use error::Error;
pub use host::{Host, Target};
pub use lists::{parse_csv, parse_list_file, parse_ruleset};
pub use policy::{Policy, Spec};
pub use rule::{Pattern, Rule, Scheme};
pub use services::{DANGEROUS_PORTS, HOST_NAME, Peer, Ports};
pub use url::{Url, UrlRule};
pub use verdict::{Denial, Grant, Route};
pub use yaml::{YamlError, from_yaml};
