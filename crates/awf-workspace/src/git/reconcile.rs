//! Git's files are not merged by path: each kind has its own rule.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::config::{self, Key, Setting};
use super::settings::{
    MAX_CONFIG_BYTES, has_login, is_address, is_allowed, is_for_new_repositories, without_secrets,
};
use super::shield::{has_secrets, is_out_of_sight};
use super::{File, Index, MAX_FILE_BYTES, Repositories, refs, stack};
use crate::apply::Role;
use crate::apply::plan::{BOTH_CHANGED, Change, Draft, Inputs, Standing};
use crate::content::Files;
use crate::error::Result;
use crate::node::{Node, Stamp, is_directory};
use crate::path::{HostPath, from_bytes, take_subtree};
use crate::planted;
use crate::text::{Shown, list};

pub(crate) fn reconcile(draft: &mut Draft<'_>, repositories: &Repositories) -> Result<()> {
    let Inputs { files, setup, set, .. } = draft.inputs;
    let (sibling_parts, sibling_branches) = repositories.siblings(&files.trees, setup);
    for part in sibling_parts {
        // Git in the guest cannot see the other work trees, and so prunes them.
        take_subtree(&mut draft.changes, &part);
    }
    keep_shielded_settings(draft);
    let survives = |directory: &Path| {
        let replaced = directory
            .ancestors()
            .any(|path| set.entries.get(path).is_some_and(|entry| entry.clears));
        !replaced && draft.inputs.base.git_directories.contains(directory)
    };
    let surviving: Vec<_> = repositories
        .all()
        .filter(|&(path, on_host)| on_host && survives(path))
        .map(|(path, _)| path)
        .collect();
    for branch in &sibling_branches {
        let by_value = surviving.iter().any(|directory| {
            branch.starts_with(directory.join("refs")) && refs::are_known(draft, directory)
        });
        if !by_value && draft.changes.get(branch).is_some_and(|change| change.after.is_some()) {
            draft.withhold(branch, refs::CHECKED_OUT);
        }
    }
    let inside = draft.changes.keys().filter(|path| repositories.above(path).next().is_some());
    for path in inside.cloned().collect::<Vec<_>>() {
        if let Some((directory, file)) = repositories.above(&path).next() {
            let survives = surviving.binary_search(&directory).is_ok();
            let has_siblings = sibling_branches.iter().any(|branch| branch.starts_with(directory));
            Reconciler { draft, repositories, directory, path: &path, has_siblings }
                .file(file, survives)?;
        }
    }
    for directory in surviving {
        refs::reconcile(draft, directory, &sibling_branches)?;
        stack::reconcile(draft, directory, &sibling_branches)?;
    }
    note_exposed_secrets(draft, repositories);
    Ok(())
}

/// Whether two versions of a file are indexes that differ only in stat data.
pub(crate) fn same_index(files: &Files, path: &Path, one: &Node, other: &Node) -> Result<bool> {
    if !path.ends_with("index") {
        return Ok(false);
    }
    let both =
        files.bytes(path, one, MAX_FILE_BYTES)?.zip(files.bytes(path, other, MAX_FILE_BYTES)?);
    Ok(both.is_some_and(|(one, other)| {
        let beside = |name: &str| files.trees.read(&path.with_file_name(name), MAX_FILE_BYTES);
        let parse = |bytes, length| Index::parse_whole(bytes, length, beside);
        let mut parsed = [20, 32]
            .into_iter()
            .filter_map(|length| parse(&one, length).zip(parse(&other, length)));
        parsed.any(|(one, other)| one.same_value(&other))
    }))
}

/// The guest saw these files without their credentials, so no copy that it made has them.
fn keep_shielded_settings(draft: &mut Draft<'_>) {
    let setup = draft.inputs.setup;
    for (path, _) in &setup.overrides {
        let after = draft.changes.get(path).map(|change| &change.after);
        if after.is_some_and(|after| !matches!(after, Some(Node::File { .. })))
            && !setup.marked_indexes.contains_key(path)
        {
            draft.withhold(path, "removing these git settings would lose their credentials");
        }
    }
}

/// The quick search at launch may miss a deeply nested repository. The walk does not.
fn note_exposed_secrets(draft: &mut Draft<'_>, repositories: &Repositories) {
    let Inputs { files, base, setup, .. } = draft.inputs;
    for path in repositories.all().map(|(directory, _)| directory.join("config")) {
        if setup.override_of(&path).is_none() && base.copy(&path).is_some_and(has_secrets) {
            let path = files.trees.relative(&path);
            let note = format!(
                "The command could read credentials in {}; keep it out with --hide.",
                path.display()
            );
            draft.plan.notes.insert(note);
        }
    }
}

struct Reconciler<'a, 'b> {
    draft: &'a mut Draft<'b>,
    repositories: &'a Repositories,
    directory: &'a Path,
    path: &'a HostPath,
    /// Work trees outside the workspace have their refs in this directory.
    has_siblings: bool,
}

/// A file as the guest left it, as the guest first saw it, and as the host has it now.
struct Versions {
    guest: Vec<u8>,
    /// `None` if unknown. A file that did not exist is empty.
    base: Option<Vec<u8>>,
    host: Vec<u8>,
    stamp: Option<Stamp>,
}

impl Reconciler<'_, '_> {
    fn file(&mut self, file: File, survives: bool) -> Result<()> {
        let trees = &self.draft.inputs.files.trees;
        let Some(change) = self.draft.changes.get_mut(self.path) else { return Ok(()) };
        let (is_directory, is_file) =
            (is_directory(change.after.as_ref()), matches!(change.after, Some(Node::File { .. })));
        change.role = match file {
            File::Object if survives => Role::Object,
            _ if is_directory => Role::Plain,
            File::PackedRefs if survives => Role::PackedRefs,
            File::Config | File::Index | File::Head | File::Reftable | File::Ref => Role::Locked,
            File::Log | File::Bookkeeping => Role::Bookkeeping,
            _ => Role::Plain,
        };
        match file {
            File::Lock if is_file => self.drop_change(),
            // Objects only add: the host's refs may need any that it has.
            File::Object if survives => {
                let current = trees.stamp(self.path)?;
                if change.after.is_none()
                    || current.is_some_and(|stamp| !(is_directory && stamp.is_directory()))
                {
                    take_subtree(&mut self.draft.changes, self.path);
                } else if !is_directory {
                    change.standing = Standing::Reconciled(None);
                }
            }
            // The guest's index comes back in one piece, and the host's may still need its own.
            File::SharedIndex
                if survives && !matches!(change.standing, Standing::Reconciled(_)) =>
            {
                take_subtree(&mut self.draft.changes, self.path);
            }
            _ if !is_file => {}
            File::Index if change.standing == Standing::Retouch => self.drop_change(),
            _ if change.standing == Standing::Retouch => {}
            File::Config => self.config()?,
            File::Index => self.index()?,
            File::Log => self.log()?,
            _ => {}
        }
        Ok(())
    }

    fn versions(&self, limit: u64) -> Result<Option<Versions>> {
        let Inputs { files, base, setup, .. } = self.draft.inputs;
        let stamp = files.trees.stamp(self.path)?;
        let after = self.draft.changes.get(self.path).and_then(|change| change.after.as_ref());
        let guest = after.map_or(Ok(None), |node| files.bytes(self.path, node, limit))?;
        let host =
            if stamp.is_some() { files.trees.read(self.path, limit) } else { Some(Vec::new()) };
        let seen = setup.override_of(self.path).or(base.copy(self.path)).map(<[u8]>::to_vec);
        let base = seen.or_else(|| (!base.entries.contains_key(self.path)).then(Vec::new));
        Ok(guest.zip(host).map(|(guest, host)| Versions { guest, base, host, stamp }))
    }

    fn drop_change(&mut self) {
        self.draft.changes.remove(self.path);
    }

    /// Replaces the guest's version by one that takes in the host's.
    fn rewrite(&mut self, bytes: Vec<u8>, stamp: Option<Stamp>, conflict: bool) {
        if let Some(change) = self.draft.changes.get_mut(self.path)
            && let Some(guest) = &change.after
        {
            let mut attributes = guest.attributes();
            attributes.mode = stamp.map_or(attributes.mode, |stamp| stamp.attributes.mode);
            change.after = Some(Node::inline(attributes, bytes));
            change.standing = if conflict {
                Standing::Conflict(BOTH_CHANGED)
            } else {
                Standing::Reconciled(stamp)
            };
        }
    }

    /// Carries the guest's changes over setting by setting, so that the host's credentials stay.
    fn config(&mut self) -> Result<()> {
        let parsed = self.versions(MAX_CONFIG_BYTES)?.and_then(|versions| {
            Some((config::parse(&versions.guest)?, config::parse(&versions.host)?, versions))
        });
        let Some((guest, host, versions)) = parsed else {
            self.draft.withhold(self.path, "git settings that cannot be checked");
            return Ok(());
        };
        let is_shielded = self.draft.inputs.setup.override_of(self.path).is_some();
        let public = if is_shielded { without_secrets(&host) } else { host.clone() };
        let base = versions.base.as_deref().and_then(config::parse);
        let [guest_values, host_values, base_values] =
            [&guest, &public, base.as_ref().unwrap_or(&public)].map(|settings| by_key(settings));

        // A header that is not tied to one address would follow a remote to any other.
        let sends_header = host.iter().any(|setting| {
            setting.key.is("http", "extraheader") && setting.key.subsection.is_none()
        });
        let logins = host.iter().filter(|setting| is_shielded && has_login(setting));
        let logins: BTreeSet<_> = logins.map(|setting| &setting.key).collect();
        let (mut taken, mut refused, mut conflict) = (Vec::new(), Vec::new(), base.is_none());
        for &key in guest_values
            .keys()
            .chain(base_values.keys().filter(|key| !guest_values.contains_key(*key)))
        {
            let [guest, host, base] = [&guest_values, &host_values, &base_values]
                .map(|all| all.get(key).map_or(&[][..], Vec::as_slice));
            if same_values(guest, base) || same_values(guest, host) {
                continue;
            }
            let judged = if guest.is_empty() { base } else { guest };
            let is_fixed = logins.contains(key)
                || (self.has_siblings && key.is("extensions", "refstorage"))
                || (sends_header && is_address(key))
                || (is_for_new_repositories(key) && versions.stamp.is_some());
            let allowed = !is_fixed && judged.iter().all(|setting| self.allows(setting));
            if allowed || self.draft.is_named(self.path) {
                conflict |= !same_values(host, base);
                if key.name.ends_with("url") && !host.is_empty() && !guest.is_empty() {
                    let address = Shown(guest[0].text());
                    self.draft
                        .plan
                        .notes
                        .insert(format!("The command points git's {key} at {address}"));
                }
                taken.push(key);
            } else {
                refused.push(key);
            }
        }
        if !refused.is_empty() {
            let reason = refusal(refused, &logins);
            let after = self.draft.changes.get(self.path).and_then(|change| change.after.clone());
            self.draft.plan.withheld.insert(self.path.clone(), (after, reason));
        } else if versions.base.as_ref() == Some(&versions.host) {
            return Ok(());
        }
        if taken.is_empty() {
            self.drop_change();
            return Ok(());
        }
        taken.sort();
        let is_taken = |setting: &&Setting| taken.binary_search(&&setting.key).is_ok();
        let (mut text, mut copied) = (Vec::new(), 0);
        for Setting { span, .. } in host.iter().filter(is_taken) {
            text.extend(&versions.host[copied..span.start]);
            copied = span.end;
        }
        text.extend(&versions.host[copied..]);
        config::render(guest.iter().filter(is_taken), &mut text);
        self.rewrite(text, versions.stamp, conflict);
        Ok(())
    }

    fn allows(&self, setting: &Setting) -> bool {
        if setting.key.is("core", "worktree") && setting.key.subsection.is_none() {
            return planted::is_work_tree(
                self.draft,
                self.repositories,
                self.directory,
                from_bytes(setting.text()),
            );
        }
        is_allowed(setting)
    }

    fn index(&mut self) -> Result<()> {
        let Inputs { files, setup, .. } = self.draft.inputs;
        let Some(versions) = self.versions(MAX_FILE_BYTES)? else { return Ok(()) };
        let hash_bytes = self.repositories.hash_bytes(self.draft, self.directory);
        let Some(guest) = Index::parse(&versions.guest, hash_bytes) else { return Ok(()) };
        let mut rewritten = guest.has_offset_table() || guest.is_split();
        let whole = guest.joined(|name| self.as_the_guest_left(name));
        let passes = |index: &Index| index.stays_in_work_tree() || self.draft.is_named(self.path);
        let Some(mut guest) = whole.filter(passes) else {
            self.draft.withhold(self.path, planted::BAD_INDEX);
            return Ok(());
        };
        let beside = |name: &str| files.trees.read(&self.directory.join(name), MAX_FILE_BYTES);
        let base = versions.base.as_deref();
        let mut base = base.and_then(|bytes| Index::parse_whole(bytes, hash_bytes, beside));
        let host = Index::parse(&versions.host, hash_bytes);
        let shared_file = host.as_ref().and_then(Index::shared_file);
        let host = host.and_then(|index| index.joined(beside));
        if let (Some(work_tree), Some(host)) = (setup.marked_indexes.get(self.path), &host) {
            let was_skipped = |file: &Path| {
                is_out_of_sight(&work_tree.join(file), files.trees.workspace(), setup)
            };
            base.iter_mut()
                .chain([&mut guest])
                .for_each(|index| index.unskip_where(host, was_skipped));
            rewritten = true;
        }
        let is_old =
            |index: &Option<Index>| index.as_ref().is_some_and(|index| index.same_value(&guest));
        if is_old(&base) || is_old(&host) {
            self.drop_change();
            return Ok(());
        }
        if let Some(base) = &base {
            self.note_stale_files(base, &guest);
        }
        let untouched = self.draft.inputs.base.is_untouched(self.path, versions.stamp.as_ref());
        let (bytes, conflict) = match (&base, &host) {
            (Some(base), Some(host)) if !base.same_value(host) => {
                let (merged, conflict) = Index::merge(base, host, &guest);
                (merged.to_bytes(), conflict)
            }
            _ => {
                let agrees =
                    untouched || base.zip(host).is_some_and(|(base, host)| base.same_value(&host));
                (if rewritten { guest.to_bytes() } else { versions.guest }, !agrees)
            }
        };
        self.rewrite(bytes, versions.stamp, conflict);
        // Git would let the unused file expire. Removed here, it is kept for an undo.
        if let Some(name) = shared_file.filter(|_| !conflict) {
            let path = HostPath(self.directory.join(name));
            let standing = Standing::Reconciled(files.trees.stamp(&path)?);
            self.draft.changes.insert(path, Change { after: None, standing, role: Role::Plain });
        }
        Ok(())
    }

    /// A file of the git directory, unless the guest's version of it is withheld.
    fn as_the_guest_left(&self, name: &str) -> Option<Vec<u8>> {
        let Inputs { files, set, .. } = self.draft.inputs;
        let path = self.directory.join(name);
        match set.entries.get(&*path) {
            _ if self.draft.plan.withheld.contains_key(&*path) => None,
            Some(entry) => files.bytes(&path, entry.node.as_ref()?, MAX_FILE_BYTES).ok()?,
            None => files.trees.read(&path, MAX_FILE_BYTES),
        }
    }

    /// A merge or checkout stages files that the guest cannot see, and so cannot update.
    fn note_stale_files(&mut self, base: &Index, guest: &Index) {
        let Inputs { files, setup, .. } = self.draft.inputs;
        let own = setup.repository.as_ref().filter(|(directory, _)| **directory == *self.directory);
        let root = setup.marked_indexes.get(self.path).or(own.map(|(_, root)| root));
        let Some(root) = root else { return };
        let stale: Vec<_> = base
            .differences(guest)
            .into_iter()
            .filter(|file| is_out_of_sight(&root.join(file), files.trees.workspace(), setup))
            .map(Path::to_owned)
            .collect();
        if !stale.is_empty() {
            self.draft.plan.notes.insert(format!(
                "The command changed git's index for files that it could not see, so these are out of date in {}: {}. Run `git restore` on them there, and remove any that git no longer tracks.",
                root.display(),
                list(&stale)
            ));
        }
    }

    /// Puts the lines that the guest added to a reflog after those that the host added.
    fn log(&mut self) -> Result<()> {
        let base = self.draft.inputs.base;
        let Some(Versions { guest, mut host, stamp, .. }) = self.versions(MAX_FILE_BYTES)? else {
            return Ok(());
        };
        let old_size = base.entries.get(self.path).map_or(0, |seen| seen.stamp.size);
        let shared = usize::try_from(old_size).ok().and_then(|size| guest.split_at_checked(size));
        if let Some((old, added)) = shared
            && !base.is_untouched(self.path, stamp.as_ref())
            && host.starts_with(old)
            && !host.ends_with(added)
        {
            host.extend(added);
            self.rewrite(host, stamp, false);
        }
        Ok(())
    }
}

/// Why the changes to these keys are withheld.
fn refusal(keys: Vec<&Key>, logins: &BTreeSet<&Key>) -> String {
    let (lossy, unlisted): (Vec<_>, Vec<_>) =
        keys.into_iter().partition(|key| logins.contains(key));
    let groups = [("would lose their login", lossy), ("are not on the allowlist", unlisted)];
    let reasons = groups.iter().filter(|(_, keys)| !keys.is_empty()).map(|(why, keys)| {
        let named: Vec<_> = keys.iter().take(8).map(ToString::to_string).collect();
        format!("git settings that {why}: {}", named.join(", "))
    });
    reasons.collect::<Vec<_>>().join("; ")
}

fn by_key(settings: &[Setting]) -> BTreeMap<&Key, Vec<&Setting>> {
    let mut keys = BTreeMap::<_, Vec<_>>::new();
    for setting in settings {
        keys.entry(&setting.key).or_default().push(setting);
    }
    keys
}

fn same_values(one: &[&Setting], other: &[&Setting]) -> bool {
    one.iter().map(|setting| &setting.value).eq(other.iter().map(|setting| &setting.value))
}
