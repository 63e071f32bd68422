//! Reflogs: the guest's new lines follow the host's. The stash is a reflog too.

use std::collections::HashSet;
use std::path::Path;

use super::Reconciler;
use super::refs::{Merge, STASH};
use crate::apply::Role;
use crate::error::Result;
use crate::git::MAX_FILE_BYTES;
use crate::git::fetch::Fetch;
use crate::git::objects::parse_id;
use crate::git::refs::{HEAD, Side, Value, path_of};
use crate::node::Node;
use crate::path::{bytes, take_subtree};

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"))
}

/// Field 0 of a line is the ref's old value, and field 1 its new one.
fn field(line: &[u8], number: usize) -> &[u8] {
    line.split(|&byte| byte == b' ').nth(number).unwrap_or_default()
}

/// A line without its old value, which git rewrites when it drops the line before.
fn identity(line: &[u8]) -> &[u8] {
    &line[field(line, 0).len()..]
}

fn is_valid(line: &[u8], fetch: &mut Fetch) -> bool {
    [0, 1].into_iter().all(|number| {
        parse_id(field(line, number), fetch.hash_bytes)
            .is_some_and(|id| id.iter().all(|&byte| byte == 0) || fetch.has(&id))
    })
}

pub(super) fn valid_lines<'a>(text: &'a [u8], fetch: &mut Fetch) -> Vec<&'a [u8]> {
    lines(text).filter(|line| is_valid(line, fetch)).collect()
}

/// `git reflog expire` can leave a stash that only the ref names. This gives it an entry.
fn add_tip(log: &mut Vec<u8>, tip: Option<&Value>) {
    let Some(Value::Object(id)) = tip else { return };
    let id = hex::encode(id);
    if !lines(log).any(|line| field(line, 1) == id.as_bytes()) {
        log.extend(format!("{} {id} awf <> 1 +0000\tstash\n", "0".repeat(id.len())).bytes());
    }
}

/// A log as the guest first saw it, as it left it, and as the host has it.
struct Logs {
    launch: Vec<u8>,
    guest: Vec<u8>,
    host: Vec<u8>,
}

impl Logs {
    fn added(&self, fetch: &mut Fetch) -> Vec<&[u8]> {
        let known: HashSet<_> =
            lines(&self.launch).chain(lines(&self.host)).map(identity).collect();
        lines(&self.guest)
            .filter(|line| !known.contains(identity(line)) && is_valid(line, fetch))
            .collect()
    }
}

impl Reconciler<'_, '_> {
    fn logs(&self, path: &Path, guest: Option<&Node>) -> Result<Logs> {
        let inputs = self.draft.inputs;
        let read = |node: Option<&Node>| -> Result<_> {
            Ok(node
                .map_or(Ok(None), |node| inputs.files.bytes(path, node, MAX_FILE_BYTES))?
                .unwrap_or_default())
        };
        Ok(Logs {
            launch: read(inputs.base.original(inputs.files, path).as_ref())?,
            guest: read(guest)?,
            host: Side::Host.read(inputs, path).unwrap_or_default(),
        })
    }

    /// Keeps the entries that either side added, less those that the guest dropped. Says whether
    /// that has decided the stash's ref.
    pub(super) fn merge_stashes(&mut self, merge: &mut Merge, fetch: &mut Fetch) -> Result<bool> {
        let path = path_of(&self.directory.join("logs"), STASH);
        let Some(change) = self.draft.changes.remove(&*path) else { return Ok(false) };
        let mut logs = self.logs(&path, change.after.as_ref())?;
        add_tip(&mut logs.launch, merge.launch.get(STASH));
        add_tip(&mut logs.guest, merge.guest.get(STASH));
        add_tip(&mut logs.host, merge.host.get(STASH));
        // What the guest popped is among its files, so the entry stays while they are pending.
        let may_drop = self.draft.plan.why_pending.is_none();
        let remaining: HashSet<_> = lines(&logs.guest).map(identity).collect();
        let dropped: HashSet<_> = lines(&logs.launch)
            .map(identity)
            .filter(|line| may_drop && !remaining.contains(line))
            .collect();
        let kept = lines(&logs.host).filter(|line| !dropped.contains(identity(line)));
        let mut added = logs.added(fetch);
        added.retain(|line| {
            parse_id(field(line, 1), fetch.hash_bytes).is_some_and(|id| fetch.has_commit(&id))
        });
        let mut top = "0".repeat(2 * fetch.hash_bytes).into_bytes();
        let mut text = Vec::new();
        for line in kept.chain(added) {
            text.extend([&top[..], identity(line)].concat());
            top = field(line, 1).to_vec();
        }
        let value = (!text.is_empty()).then(|| Value::parse(&top));
        if text != logs.host {
            merge.stash_log = Some(value.is_some().then(|| Node::text(text)));
            if value.as_ref() != merge.host.get(STASH) {
                merge.updates.insert(STASH.to_vec(), value);
            }
        }
        Ok(true)
    }

    pub(super) fn merge_logs(&mut self, merge: &Merge, fetch: &mut Fetch) -> Result<()> {
        let directory = self.directory.join("logs");
        let is_diverged = self.checkout().is_some_and(|checkout| checkout.is_diverged);
        let mut appended = Vec::new();
        for (path, change) in take_subtree(&mut self.draft.changes, &directory) {
            let name = bytes(path.strip_prefix(&directory).unwrap_or(&path));
            if merge.updates.get(name) == Some(&None) {
                self.draft.put(&path, None, Role::Bookkeeping)?;
            } else if merge.outcome(name) != merge.guest.get(name) || name == HEAD && is_diverged {
                self.draft.plan.postponed.insert(path);
            } else if merge.guest.contains_key(name)
                && matches!(change.after, Some(Node::File { .. }))
            {
                let logs = self.logs(&path, change.after.as_ref())?;
                let added = logs.added(fetch).concat();
                if !added.is_empty() {
                    appended.push((
                        path,
                        Some(Node::text([logs.host, added].concat())),
                        Role::Bookkeeping,
                    ));
                }
            }
        }
        // Unlike other logs, this one is the only place that names its entries.
        let stash = path_of(&directory, STASH);
        appended
            .extend(merge.stash_log.clone().map(|log| (stash.as_path().into(), log, Role::Locked)));
        appended.into_iter().try_for_each(|(path, log, role)| self.draft.put(&path, log, role))
    }
}
