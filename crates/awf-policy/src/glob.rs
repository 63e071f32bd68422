//! Many `*` patterns matched at once.

use std::collections::HashMap;

const STAR: u8 = b'*';

/// A trie of patterns, run as an automaton. A look-up follows only the branches that the text
/// spells, so its cost depends on the text and not on how many patterns there are.
#[derive(Clone, Debug, Default)]
pub(crate) struct GlobSet {
    edges: HashMap<(Node, u8), Node>,
    values: HashMap<Node, Vec<usize>>,
}

/// The root is the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Node {
    id: usize,
    /// Entered by a `*`, so it consumes any byte and stays.
    is_star: bool,
}

impl GlobSet {
    pub fn insert(&mut self, pattern: &str, value: usize) {
        let mut node = Node::default();
        // Names differ most at the front and agree at the back, so the trie runs backwards.
        for byte in pattern.bytes().rev() {
            if byte == STAR && node.is_star {
                continue;
            }
            let fresh = Node { id: self.edges.len() + 1, is_star: byte == STAR };
            node = *self.edges.entry((node, byte)).or_insert(fresh);
        }
        self.values.entry(node).or_default().push(value);
    }

    /// The values of the patterns that match all of `text`. A `*` in the text is matched only by
    /// a `*` in a pattern, so this also tells whether one pattern covers another.
    pub fn matches(&self, text: &str) -> Vec<usize> {
        if self.edges.is_empty() {
            return Vec::new();
        }
        let (mut active, mut next) = (Vec::new(), Vec::new());
        self.enter(Node::default(), &mut active);
        for byte in text.bytes().rev() {
            for node in active.drain(..) {
                if node.is_star {
                    next.push(node);
                }
                if let Some(&child) = self.edges.get(&(node, byte)) {
                    self.enter(child, &mut next);
                }
            }
            next.sort_unstable();
            next.dedup();
            std::mem::swap(&mut active, &mut next);
        }
        active.iter().filter_map(|node| self.values.get(node)).flatten().copied().collect()
    }

    fn enter(&self, node: Node, active: &mut Vec<Node>) {
        active.push(node);
        active.extend(self.edges.get(&(node, STAR)));
    }
}
