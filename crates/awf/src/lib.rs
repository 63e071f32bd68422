//! The Agentic Workflow Firewall: run an untrusted agent behind an allowlist.
