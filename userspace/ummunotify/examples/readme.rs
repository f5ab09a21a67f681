//! The README's example.

use ummunotify::Monitor;

fn main() -> ummunotify::Result<()> {
    let monitor = Monitor::open()?;
    let buffer = vec![0u8; 64 << 20];
    let start = buffer.as_ptr() as usize;
    monitor.register(start..start + buffer.len(), 7)?; // watch it, then pin it

    drop(buffer);
    if monitor.changed() {
        monitor.process(|event| println!("registration {} is stale", event.cookie))?;
    }
    monitor.deregister(7)
}
