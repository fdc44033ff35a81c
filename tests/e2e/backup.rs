//! Two controllers.
