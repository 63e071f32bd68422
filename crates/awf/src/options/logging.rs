//! What is said, and where logs go.

use super::section;
use crate::log::{Format, Level};
use std::path::PathBuf;

section! {
    #[command(next_help_heading = "Logging")]
    pub struct Logging {
        /// How much AWF itself says on standard error [default: info]
        #[arg(long, value_name = "LEVEL", global = true)]
        pub log_level: Option<Level>,

        /// json prints one object per message [default: text]
        #[arg(long, value_name = "FORMAT", global = true, hide_short_help = true)]
        pub log_format: Option<Format>,

        /// Say where the run's time went
        #[arg(long, hide_short_help = true)]
        pub timings: bool,

        /// Unused
        #[arg(long, hide = true)]
        pub session_state_dir: Option<PathBuf>,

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
