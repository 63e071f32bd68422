//! Refs come back by value. One moves only from the value that the guest started with, and where
//! it cannot, the guest's commits get a branch of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::PathBuf;

use super::Reconciler;
use crate::error::Result;
use crate::git::fetch::Fetch;
use crate::git::refs::{HEAD, Name, PACKED, Refs, Side, Value, is_valid_name, path_of};
use crate::git::reftable;
use crate::node::Node;
use crate::path::HostPath;
use crate::text::Shown;

pub(super) const STASH: &[u8] = b"refs/stash";
pub(super) const BROKEN: &str = "reftables that are incomplete or malformed";
const BRANCHES: &[u8] = b"refs/heads/";
const REMOTES: &[u8] = b"refs/remotes/";
/// Where git looks for a short name, in order.
const SEARCHED: [&[u8]; 4] = [b"refs/", b"refs/tags/", BRANCHES, REMOTES];
const CHECKED_OUT: &str = "this branch is checked out in another work tree";

/// Why a ref does not come back.
pub(super) struct Refusal {
    pub reason: &'static str,
    /// Naming it lets it through.
    pub is_negotiable: bool,
}

/// The three versions of a git directory's refs, and what is to become of the host's.
pub(super) struct Merge {
    pub launch: Refs,
    pub guest: Refs,
    pub host: Refs,
    /// `None` deletes.
    pub updates: BTreeMap<Name, Option<Value>>,
    /// Some ref of the guest's does not come back as it is.
    pub is_partial: bool,
    /// The stash's reflog, if it changes.
    pub stash_log: Option<Option<Node>>,
}

impl Merge {
    /// The value that the host will have.
    pub fn outcome(&self, name: &[u8]) -> Option<&Value> {
        self.updates.get(name).map_or_else(|| self.host.get(name), Option::as_ref)
    }

    /// Whether another ref stands where this one's directory would be, or the other way round.
    fn is_obstructed(&self, name: &[u8]) -> bool {
        let mut above = (0..name.len()).filter(|&end| name[end] == b'/').map(|end| &name[..end]);
        let directory = [name, b"/"].concat();
        let from = (Bound::Included(&directory[..]), Bound::Unbounded);
        let on_host = self
            .host
            .range::<[u8], _>(from)
            .map(|(name, _)| name)
            .take_while(|name| name.starts_with(&directory));
        let updated = self
            .updates
            .range::<[u8], _>(from)
            .map(|(name, _)| name)
            .take_while(|name| name.starts_with(&directory));
        above.any(|name| self.outcome(name).is_some())
            || on_host.chain(updated).any(|name| self.outcome(name).is_some())
    }
}

impl Reconciler<'_, '_> {
    pub(super) fn merge_refs(&mut self, fetch: &mut Fetch) -> Result<()> {
        let inputs = self.draft.inputs;
        let [launch, guest, host] =
            [Side::Launch, Side::Guest, Side::Host].map(|side| side.refs(inputs, self.directory));
        let formats = [Side::Launch, Side::Guest, Side::Host]
            .map(|side| side.has_reftables(inputs, self.directory));
        let (Some(launch), Some(guest), Some(host)) = (launch, guest, host) else {
            self.refuse_all_refs(BROKEN);
            return Ok(());
        };
        if formats[0] != formats[1] {
            self.refuse_all_refs("the command changed the format of git's refs");
            return Ok(());
        }
        let mut merge = Merge {
            launch,
            guest,
            host,
            updates: BTreeMap::new(),
            is_partial: false,
            stash_log: None,
        };
        if self.directory == self.common {
            merge.is_partial = !self.shared_updates.is_empty();
            merge.updates.append(self.shared_updates);
        }
        let names: BTreeSet<_> = merge.launch.keys().chain(merge.guest.keys()).collect();
        let changed =
            names.into_iter().filter(|name| merge.launch.get(*name) != merge.guest.get(*name));
        let mut changed: Vec<_> = changed.cloned().collect();
        // Deletions make room for new names, and `HEAD` depends on what becomes of its branch.
        changed.sort_by_key(|name| (name == HEAD, merge.guest.contains_key(name)));
        let has_stash_log = !formats[2] && self.merge_stashes(&mut merge, fetch)?;
        for name in changed.iter().filter(|name| !(has_stash_log && *name == STASH)) {
            self.merge_ref(&mut merge, name, formats[1], fetch);
        }
        if formats[2] {
            self.write_reftables(&merge, fetch.hash_bytes)
        } else {
            self.merge_logs(&merge, fetch)?;
            self.write_ref_files(&merge)
        }
    }

    fn merge_ref(&mut self, merge: &mut Merge, name: &Name, in_reftables: bool, fetch: &mut Fetch) {
        let loose = path_of(self.directory, name);
        let file = self.file_of(name, in_reftables);
        let is_checked_out = self.sibling_branches.contains(&*loose);
        if !self.draft.changes.contains_key(&*file) || self.draft.was_settled(&loose) {
            merge.is_partial = true;
            return;
        }
        let guest = merge.guest.get(name).cloned();
        if guest.as_ref() == merge.host.get(name) {
            return;
        }
        let is_new = !merge.launch.contains_key(name);
        let refusal = match &guest {
            _ if is_checked_out => Some(Refusal { reason: CHECKED_OUT, is_negotiable: true }),
            None if name == HEAD => {
                Some(Refusal { reason: "git needs its HEAD", is_negotiable: false })
            }
            None => None,
            Some(Value::Symbolic(target))
                if name == HEAD
                    && merge.guest.contains_key(target)
                    && merge.outcome(target).is_none()
                    && !self.is_diverged() =>
            {
                Some(Refusal {
                    reason: "the branch that this names did not come back",
                    is_negotiable: true,
                })
            }
            Some(_) => None,
        };
        let own_refusal = guest
            .as_ref()
            .and_then(|value| judge(name, value, is_new, &[&merge.guest, &merge.host], fetch));
        let mut refusals = own_refusal.into_iter().chain(refusal);
        if let Some(refusal) =
            refusals.find(|refusal| !(refusal.is_negotiable && self.draft.is_released(&file)))
        {
            merge.is_partial = true;
            let node = guest.filter(|_| file == loose).map(|value| Node::text(value.to_text()));
            let node = node.or_else(|| self.draft.changes[&*file].after.clone());
            let reason = if file == loose {
                refusal.reason.to_owned()
            } else {
                format!("{}: {}", Shown(name), refusal.reason)
            };
            self.draft.plan.withheld.insert(HostPath(file), (node, reason));
            return;
        }

        let is_pseudoref = !name.starts_with(b"refs/");
        let is_pinned = is_pseudoref && self.is_diverged()
            || self.checkouts.iter().any(|checkout| {
                checkout.common == self.directory && checkout.pinned.contains(name)
            });
        let is_free = merge.host.get(name) == merge.launch.get(name) && !is_pinned;
        if is_free && (guest.is_none() || !merge.is_obstructed(name)) {
            self.draft.plan.settled.push(HostPath(loose));
            merge.updates.insert(name.clone(), guest);
            return;
        }
        // If the host comes back to where it was, a later apply can still move it.
        merge.is_partial = true;
        self.draft.plan.postponed.extend([file, loose].map(HostPath));
        match guest {
            // What the host fetched from a remote is as good as what the guest did.
            _ if name.starts_with(REMOTES) || is_pseudoref && name != HEAD => {}
            Some(value @ Value::Object(_)) => self.divert(merge, name, value),
            None => drop(self.draft.plan.notes.insert(format!(
                "The command deleted {}, which the host has used since, so it stays.",
                Shown(name)
            ))),
            Some(_) => {}
        }
    }

    fn is_diverged(&self) -> bool {
        self.checkout().is_some_and(|checkout| checkout.is_diverged)
    }

    /// The file of the guest's that stands for a ref, to select it or to let it through.
    pub(super) fn file_of(&self, name: &[u8], in_reftables: bool) -> PathBuf {
        let loose = path_of(self.directory, name);
        if in_reftables {
            self.directory.join(reftable::DIRECTORY)
        } else if name == HEAD || self.draft.changes.contains_key(&*loose) {
            loose
        } else {
            self.directory.join(PACKED)
        }
    }

    /// Gives the guest's value a name that has the run's id in it.
    fn divert(&mut self, merge: &mut Merge, name: &[u8], value: Value) {
        let mut spaces = [&b"refs/tags/"[..], b"refs/notes/", BRANCHES, b"refs/"].into_iter();
        let (space, short) = spaces
            .find_map(|space| Some((space, name.strip_prefix(space)?)))
            .unwrap_or((BRANCHES, b"detached"));
        let space = if space == b"refs/" { BRANCHES } else { space };
        let run = self.draft.inputs.run_id.as_bytes();
        // A branch that is called `awf` leaves no room below that name.
        let names = [b"awf/", b"awf-"].map(|start| [space, start, run, b"/", short].concat());
        let side = names.iter().find(|side| !merge.is_obstructed(side)).unwrap_or(&names[0]);
        let path = path_of(self.common, side);
        if self.draft.was_settled(&path) || merge.host.contains_key(side) {
            return;
        }
        self.draft.plan.settled.push(HostPath(path));
        self.draft.plan.side_branches.push(Shown(&side[space.len()..]).to_string());
        if self.directory == self.common {
            merge.updates.insert(side.clone(), Some(value));
        } else {
            self.shared_updates.insert(side.clone(), Some(value));
        }
    }

    pub(super) fn refuse_all_refs(&mut self, reason: &str) {
        for name in ["HEAD", "refs", PACKED, reftable::DIRECTORY, "logs"] {
            self.draft.refuse(&self.directory.join(name), reason);
        }
    }
}

/// Whether a value may stand under this name. `others` are the refs that it could be taken for.
pub(super) fn judge(
    name: &[u8],
    value: &Value,
    is_new: bool,
    others: &[&Refs],
    fetch: &mut Fetch,
) -> Option<Refusal> {
    let refuse = |reason| Some(Refusal { reason, is_negotiable: false });
    let withhold = |reason| Some(Refusal { reason, is_negotiable: true });
    let is_branch = name == HEAD || name.starts_with(BRANCHES) || name == STASH;
    let is_pseudoref =
        |name: &[u8]| name.iter().all(|byte| byte.is_ascii_uppercase() || *byte == b'_');
    // Reftables hold `ORIG_HEAD` and its like too.
    if !(is_valid_name(name)
        || is_pseudoref(name)
            && (name.ends_with(HEAD)
                || name.windows(5).any(|word| word == b"MERGE")
                || name.starts_with(b"BISECT_")))
    {
        return refuse("git allows no ref of this name");
    }
    match value {
        Value::Malformed => return refuse("a ref that is malformed"),
        Value::Object(id) if id.len() != fetch.hash_bytes || !fetch.has(id) => {
            return refuse("this names an object that did not come back");
        }
        Value::Object(id) if is_branch && !fetch.has_commit(id) => {
            return refuse("a branch must name a commit");
        }
        Value::Symbolic(target) if !is_valid_name(target) => {
            return refuse("a ref that is malformed");
        }
        Value::Symbolic(target)
            if !(name == HEAD && target.starts_with(BRANCHES)
                || name.starts_with(REMOTES) && target.starts_with(REMOTES)) =>
        {
            return withhold("this makes one ref stand for another");
        }
        _ => {}
    }
    if name.to_ascii_lowercase().starts_with(b"refs/replace/") {
        return withhold("this makes git show one object in place of another");
    }
    (is_new && shadows(name, others))
        .then(|| withhold("git would take this for another ref of the same short name"))
        .flatten()
}

fn shadows(name: &[u8], others: &[&Refs]) -> bool {
    SEARCHED.iter().enumerate().any(|(rank, space)| {
        name.strip_prefix(*space).is_some_and(|short| {
            let mut later = SEARCHED[rank + 1..].iter().map(|space| [space, short].concat());
            later.any(|hidden| others.iter().any(|refs| refs.contains_key(&hidden)))
        })
    })
}
