//! What the process's other caches, and its exit, may do to this one.

use super::{shared::Shared, siblings::Sibling, Mode};
use crate::{sync::thread_token, Backend};
use std::sync::atomic::Ordering::Relaxed;

impl<B: Backend> Sibling for Shared<B> {
    fn bytes_within_reach(&self) -> usize {
        let is_within_reach = self.config.is_own_memory
            && (self.config.releases_anywhere || self.home().load(Relaxed) == thread_token());
        if is_within_reach {
            self.ledger().cached_bytes()
        } else {
            0
        }
    }

    fn is_pooled(&self) -> bool {
        self.config.limits.pool.is_some()
    }

    fn evict(&self, wanted: usize) -> bool {
        self.edit(|ledger, retired| {
            let mut freed = 0;
            while freed < wanted {
                let Some(len) = ledger.evict(usize::MAX, retired) else { break };
                freed += len;
            }
            freed > 0
        })
    }

    fn report(&self) {
        if !self.config.print_stats {
            return;
        }
        let mode = match self.mode() {
            Mode::Cached if !self.config.is_own_memory => "cached (a peer's memory)".into(),
            mode => mode.to_string(),
        };
        let ledger = self.ledger();
        let refusal = ledger.last_refusal.as_ref().map(|error| format!("; last refusal: {error}"));
        let line = format!("{mode}: {}{}", ledger.stats(), refusal.unwrap_or_default());
        drop(ledger);
        super::settings::say(&line);
    }
}
