//! Health checks and notifications.
