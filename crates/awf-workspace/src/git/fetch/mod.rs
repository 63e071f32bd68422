//! Takes in a guest's objects as a fetch would: each is hashed, and none arrives without all that
//! it refers to. So whatever the host has is whole, and a ref may point at any of it.

mod arrivals;
mod supply;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

pub(super) use supply::Supply;

use super::objects::{Database, Fault, Id, Kind, Link, alternates_in, loose_path, parse_id};
use super::refs::Side;
use super::{File, config};
use crate::apply::Role;
use crate::apply::plan::{Change, Draft, Inputs, Standing};
use crate::error::Result;
use crate::node::{Node, is_directory};
use crate::path::{HostPath, below};
use crate::text::Shown;
use arrivals::Arrival;

/// The refusals past this many are only counted.
const MAX_NOTES: usize = 3;

/// The objects that one repository will have.
pub(super) struct Fetch {
    directory: PathBuf,
    /// The host has the repository, and the guest did not replace it.
    survives: bool,
    pub hash_bytes: usize,
    supply: Supply,
    /// The kind of each object that arrives, and in how many files.
    arriving: HashMap<Id, (Kind, usize)>,
    accepted: Vec<HostPath>,
    /// The commits that the guest's git takes to have no parents.
    boundary: BTreeSet<Id>,
    /// The commits that arrive without their parents.
    shallow: BTreeSet<Id>,
    /// It is a partial clone, so its remote promises the files that it lacks.
    is_partial: bool,
}

impl Fetch {
    /// Checks the objects that the guest left in this common git directory.
    pub fn check(
        draft: &mut Draft<'_>,
        directory: &Path,
        survives: bool,
        hash_bytes: usize,
    ) -> Self {
        let inputs = draft.inputs;
        let objects = directory.join("objects");
        let mut supply = Supply::default();
        if survives {
            supply = Supply::open(inputs.files, directory, hash_bytes);
        }
        let alternates = objects.join("info/alternates");
        if draft.changes.contains_key(&*alternates) {
            let text = Side::Guest.read(inputs, &alternates).unwrap_or_default();
            alternates_in(&objects, &text)
                .iter()
                .for_each(|other| supply.host.add(other, hash_bytes, 1));
        }
        let settings =
            if survives { Side::Host } else { Side::Guest }.read(inputs, &directory.join("config"));
        let settings = settings.and_then(|text| config::parse(&text)).unwrap_or_default();
        let mut fetch = Self {
            directory: directory.to_owned(),
            survives,
            hash_bytes,
            supply,
            arriving: HashMap::new(),
            accepted: Vec::new(),
            boundary: shallow_commits(inputs, Side::Guest, directory, hash_bytes),
            shallow: BTreeSet::new(),
            is_partial: settings.iter().any(|it| {
                it.key.is("remote", "promisor") || it.key.is("extensions", "partialclone")
            }),
        };
        let mut refusals = Vec::new();
        let arrivals = arrivals::read(inputs, &fetch, &mut refusals);
        fetch.connect(arrivals, &mut refusals);
        for (path, fault) in refusals.iter().take(MAX_NOTES) {
            let path = inputs.files.trees.relative(path);
            draft.plan.notes.insert(format!("Refused {}: {fault}.", Shown::path(&path)));
        }
        if refusals.len() > MAX_NOTES {
            draft
                .plan
                .notes
                .insert(format!("Refused {} files of git's objects in all.", refusals.len()));
        }
        fetch
    }

    fn host(&self) -> &Database {
        &self.supply.host
    }

    /// Whether the repository will have this object, and all that it refers to.
    pub fn has(&mut self, id: &[u8]) -> bool {
        self.arriving.contains_key(id) || self.supply.provide(id, &self.boundary, self.is_partial)
    }

    /// Like [`Self::has`], for an entry of the index, which a partial clone need not have.
    pub fn has_blob(&mut self, id: &[u8]) -> bool {
        self.has(id) || self.is_partial
    }

    pub fn has_commit(&mut self, id: &[u8]) -> bool {
        match self.arriving.get(id) {
            Some((kind, _)) => *kind == Kind::Commit,
            None => {
                self.has(id)
                    && self.supply.read(id).is_some_and(|object| object.kind == Kind::Commit)
            }
        }
    }

    fn is_satisfied(&mut self, link: &Link, is_promised: bool) -> bool {
        if let Some((kind, _)) = self.arriving.get(&link.id) {
            return *kind == link.kind;
        }
        if self.has(&link.id) {
            return true;
        }
        match &link.child {
            Some(child) if self.boundary.contains(child) => {
                self.shallow.insert(child.clone());
                true
            }
            Some(_) => is_promised,
            None => is_promised || self.is_partial && link.kind != Kind::Commit,
        }
    }

    /// Refuses each file that needs a missing object, and then those that needed one of its own.
    fn connect(&mut self, arrivals: Vec<Arrival>, refusals: &mut Vec<(HostPath, Fault)>) {
        let mut needed_by = HashMap::<&Id, Vec<usize>>::new();
        for (number, arrival) in arrivals.iter().enumerate() {
            for (id, kind) in &arrival.objects {
                self.arriving.entry(id.clone()).or_insert((*kind, 0)).1 += 1;
            }
            for link in &arrival.links {
                needed_by.entry(&link.id).or_default().push(number);
            }
        }
        let mut is_refused = vec![false; arrivals.len()];
        let mut pending: BTreeSet<_> = (0..arrivals.len()).collect();
        while let Some(number) = pending.pop_first() {
            let arrival = &arrivals[number];
            let Some(missing) =
                arrival.links.iter().find(|link| !self.is_satisfied(link, arrival.is_promised))
            else {
                continue;
            };
            is_refused[number] = true;
            refusals.push((arrival.files[0].clone(), Fault::Missing(missing.id.clone())));
            for (id, _) in &arrival.objects {
                if let Some((_, files)) = self.arriving.get_mut(id) {
                    *files -= 1;
                    if *files == 0 {
                        self.arriving.remove(id);
                        pending.extend(
                            needed_by
                                .get(id)
                                .into_iter()
                                .flatten()
                                .filter(|&&other| !is_refused[other]),
                        );
                    }
                }
            }
        }
        let accepted = arrivals.into_iter().zip(is_refused).filter(|(_, is_refused)| !is_refused);
        self.accepted = accepted.flat_map(|(arrival, _)| arrival.files).collect();
        self.accepted.sort();
    }

    /// Leaves in the draft the objects that passed, and adds those that the host has pruned.
    pub fn finish(mut self, draft: &mut Draft<'_>) -> Result<()> {
        let directory = &self.directory;
        let is_object = |path: &Path| {
            path.strip_prefix(directory)
                .is_ok_and(|inner| matches!(File::at(inner), File::Object | File::LfsObject))
        };
        let unwanted = below(&draft.changes, directory).filter(|(path, change)| {
            // In a repository that survives, objects only add: the host's refs may need any.
            let is_refused_file = matches!(change.after, Some(Node::File { .. }))
                && self.accepted.binary_search(path).is_err();
            let is_needed = is_directory(change.after.as_ref())
                && draft.changes.contains_key(&*path.join("alternates"));
            is_object(path) && (self.survives && !is_needed || is_refused_file)
        });
        for path in unwanted.map(|(path, _)| path.clone()).collect::<Vec<_>>() {
            draft.changes.remove(&path);
        }
        if self.survives {
            for path in &self.accepted {
                let node = draft.inputs.set.entries.get(path).and_then(|entry| entry.node.clone());
                draft.put(path, node, Role::Object)?;
            }
            for (id, node) in self.supply.take_restored() {
                draft.put(
                    &loose_path(&directory.join("objects"), &id),
                    Some(node),
                    Role::Object,
                )?;
            }
        }
        self.write_shallow(draft)
    }

    /// A commit is listed only while its parents are truly missing, so the list can hide nothing.
    fn write_shallow(&mut self, draft: &mut Draft<'_>) -> Result<()> {
        let path = self.directory.join("shallow");
        let mut shallow = std::mem::take(&mut self.shallow);
        shallow.retain(|id| self.arriving.contains_key(id));
        shallow.append(&mut self.supply.shallow);
        let on_host = shallow_commits(draft.inputs, Side::Host, &self.directory, self.hash_bytes);
        for id in on_host.iter().filter(|_| self.survives) {
            let links = self.host().read(id).and_then(|commit| commit.links(id).ok());
            let is_there = |link: &Link| {
                self.arriving.contains_key(&link.id) || self.host().contains(&link.id)
            };
            let is_deepened = !self.boundary.contains(id)
                && links.is_some_and(|links| links.iter().all(is_there));
            if !is_deepened {
                shallow.insert(id.clone());
            }
        }
        let text: String = shallow.iter().map(|id| hex::encode(id) + "\n").collect();
        let after = (!text.is_empty()).then(|| Node::text(text.into_bytes()));
        if !self.survives {
            draft.changes.entry(HostPath(path)).and_modify(|change| {
                *change = Change { after, standing: Standing::ByPath, role: Role::Plain }
            });
        } else if shallow == on_host {
            draft.changes.remove(&*path);
        } else {
            // Like the objects that it speaks of, it is never taken back.
            draft.put(&path, after, Role::Object)?;
        }
        Ok(())
    }
}

fn shallow_commits(
    inputs: Inputs<'_>,
    side: Side,
    directory: &Path,
    hash_bytes: usize,
) -> BTreeSet<Id> {
    let text = side.read(inputs, &directory.join("shallow")).unwrap_or_default();
    text.split(|&byte| byte == b'\n').filter_map(|line| parse_id(line, hash_bytes)).collect()
}
