//! What is said, and where logs go.

use super::section;
use crate::log::Level;
use std::path::PathBuf;

section! {
    #[command(next_help_heading = "Logging")]
    pub struct Logging {
        /// How much AWF itself says on standard error [default: info]
        #[arg(long, value_name = "LEVEL", global = true)]
        pub log_level: Option<Level>,

        /// Where access.log and the API proxy's logs go [default: the run's record]
        #[arg(long, value_name = "DIR")]
        pub proxy_logs_dir: Option<PathBuf>,

        /// Where the policy manifest and diagnostics go [default: $AWF_AUDIT_DIR, or the run's record]
        #[arg(long, value_name = "DIR")]
        pub audit_dir: Option<PathBuf>,

        /// Save the VMM's logs and state in the audit directory
        #[arg(long)]
        pub diagnostic_logs: bool,
    }
}
