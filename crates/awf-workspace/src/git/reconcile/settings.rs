//! Settings come back one by one, and the host's credentials stay.

use std::collections::{BTreeMap, BTreeSet};

use super::Reconciler;
use crate::apply::plan::Draft;
use crate::error::Result;
use crate::git::config::{self, Key, Setting};
use crate::git::settings::{
    MAX_CONFIG_BYTES, has_login, is_address, is_allowed, is_for_new_repositories, without_secrets,
};
use crate::node::Node;
use crate::path::{HostPath, from_bytes};
use crate::planted;
use crate::text::Shown;

/// The guest saw these files without their credentials, so no copy that it made has them.
pub(super) fn keep_shielded(draft: &mut Draft<'_>) {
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

impl Reconciler<'_, '_> {
    pub(super) fn config(&mut self, path: &HostPath) -> Result<()> {
        let parsed = self.versions(path, MAX_CONFIG_BYTES)?.and_then(|versions| {
            Some((config::parse(&versions.guest)?, config::parse(&versions.host)?, versions))
        });
        let Some((guest, host, versions)) = parsed else {
            self.draft.withhold(path, "git settings that cannot be checked");
            return Ok(());
        };
        let is_shielded = self.draft.inputs.setup.override_of(path).is_some();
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
                || (sends_header && is_address(key))
                || (self.is_established()
                    && judged.iter().any(|setting| is_for_new_repositories(setting)));
            let allowed = !is_fixed && judged.iter().all(|setting| self.allows(setting));
            if allowed || self.draft.is_released(path) {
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
            let after = self.draft.changes.get(path).and_then(|change| change.after.clone());
            self.draft.plan.withheld.insert(path.clone(), (after, reason));
        } else if versions.base.as_ref() == Some(&versions.host) {
            return Ok(());
        }
        if taken.is_empty() {
            self.drop_change(path);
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
        self.rewrite(path, text, versions.stamp, conflict);
        Ok(())
    }

    /// Whether the user has a work tree here whose files the settings could hide.
    fn is_established(&self) -> bool {
        self.repositories.survives(self.draft.inputs, self.common)
    }

    fn allows(&self, setting: &Setting) -> bool {
        if setting.key.is("core", "worktree") && setting.key.subsection.is_none() {
            // A submodule's changes when it is moved.
            let is_fixed = self.is_established() && self.directory.ends_with(".git");
            return !is_fixed
                && planted::is_work_tree(
                    self.draft,
                    self.repositories,
                    self.directory,
                    from_bytes(setting.text()),
                );
        }
        is_allowed(setting)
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
    let mut reason = reasons.collect::<Vec<_>>().join("; ");
    if groups[1].1.iter().any(|key| key.is("core", "hookspath")) {
        reason += "; so the hooks that the command set up are off";
    }
    reason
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
