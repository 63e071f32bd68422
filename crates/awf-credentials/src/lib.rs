//! Secrets, the API proxy that injects them, and the guest's environment.
