//! Host maintenance, holds and pauses.
