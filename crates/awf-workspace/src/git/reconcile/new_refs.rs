//! The refs of a repository that the guest made. They come back in its own files, once checked.

use super::Reconciler;
use super::logs::valid_lines;
use super::refs::{BROKEN, judge};
use crate::error::Result;
use crate::git::MAX_FILE_BYTES;
use crate::git::fetch::Fetch;
use crate::git::refs::{PACKED, Side, parse_packed, write_packed};
use crate::git::reftable;
use crate::node::Node;
use crate::path::below;
use crate::text::Shown;

impl Reconciler<'_, '_> {
    pub(super) fn check_new_refs(&mut self, fetch: &mut Fetch) -> Result<()> {
        let inputs = self.draft.inputs;
        let Some(refs) = Side::Guest.refs(inputs, self.directory) else {
            self.draft.refuse(&self.directory.join(reftable::DIRECTORY), BROKEN);
            return Ok(());
        };
        // Its settings choose the format, so whichever is not checked here must not come back.
        let in_reftables = Side::Guest.has_reftables(inputs, self.directory);
        let packed_path = self.directory.join(PACKED);
        let mut packed = parse_packed(&Side::Guest.read(inputs, &packed_path).unwrap_or_default());
        packed.retain(|name, value| !in_reftables && refs.get(name) == Some(value));
        if in_reftables {
            let loose = below(&self.draft.changes, &self.directory.join("refs"))
                .map(|(path, _)| path.clone())
                .collect::<Vec<_>>();
            let stub = self.directory.join("refs/heads");
            loose
                .iter()
                .filter(|path| ***path != stub)
                .for_each(|path| self.draft.refuse(path, "a loose ref beside reftables"));
        }
        for (name, value) in &refs {
            let file = self.file_of(name, in_reftables);
            // A clone may well have a tag and a branch of one name.
            let Some(refusal) = judge(name, value, false, &[], fetch) else { continue };
            if refusal.is_negotiable && self.draft.is_released(&file) {
                continue;
            }
            let reason = format!("{}: {}", Shown(name), refusal.reason);
            packed.remove(name);
            if file == packed_path {
                self.draft.plan.notes.insert(format!("Left out {reason}."));
            } else {
                self.draft.refuse(&file, &reason);
            }
        }
        self.replace_contents(&packed_path, |_| write_packed(&packed))?;
        let logs: Vec<_> = below(&self.draft.changes, &self.directory.join("logs"))
            .map(|(path, _)| path.clone())
            .collect();
        logs.iter().try_for_each(|path| {
            self.replace_contents(path, |text| valid_lines(text, fetch).concat())
        })
    }

    fn replace_contents(
        &mut self,
        path: &std::path::Path,
        replace: impl FnOnce(&[u8]) -> Vec<u8>,
    ) -> Result<()> {
        let files = self.draft.inputs.files;
        if let Some(Some(node @ Node::File { .. })) =
            self.draft.changes.get_mut(path).map(|change| &mut change.after)
        {
            let text = files.bytes(path, node, MAX_FILE_BYTES)?.unwrap_or_default();
            *node = Node::inline(node.attributes(), replace(&text));
        }
        Ok(())
    }
}
