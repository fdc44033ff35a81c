//! Fault seeds that once broke an invariant. A change to how plans are drawn gives them other meanings.

use crate::sim::faults;

fn passes(seeds: &[u64]) {
    for &seed in seeds {
        assert_eq!(faults::run(seed..seed + 1, || ()).failures, [].into());
    }
}

#[test]
fn a_seed_tells_the_same_story_each_time() {
    let story = faults::narrate(11);
    assert!(story.0.len() > 50);
    assert_eq!(story, faults::narrate(11));
}
