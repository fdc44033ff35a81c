//! What the emulator offers to whoever runs real guests: their power, and their serial ports.

use serde_json::{Value, json};

use crate::harness::*;

#[tokio::test]
async fn a_guest_keeps_its_power_while_it_shuts_down_but_not_through_a_reset_or_a_failure() {
    let cloud = Cloud::start("").await;
    cloud.succeeds(cloud.bulk("h4d", &["n-0", "n-1", "n-2", "n-3"], json!({})).await).await;
    cloud.event(json!({"kind": "timing", "preemption_notice": "1h", "delete": "1h"})).await;
    cloud.delete("Z/instances/n-0").await;
    cloud.event(json!({"kind": "maintenance", "vm": "n-1", "starts_in": "0s", "lasts": "1h"})).await;
    cloud.event(json!({"kind": "kill", "vm": "n-2"})).await;
    cloud.succeeds(cloud.post("Z/instances/n-3/reset", Value::Null).await).await;
    let vms = cloud.get("/emulator/vms").await;
    assert_eq!(each(&vms, "power"), ["shutting-down", "shutting-down", "off", "on"]);
    assert_eq!((&vms[2]["boots"], &vms[3]["boots"]), (&json!(1), &json!(2)));

    cloud.event(json!({"kind": "timing", "preemption_notice": "0.2s"})).await;
    cloud.delete("Z/instances/n-3").await;
    cloud.until("/emulator/vms", |vms| vms[3]["power"] == "off").await;
}

#[tokio::test]
async fn a_serial_port_gives_the_last_mib_of_what_the_guest_wrote() {
    let cloud = Cloud::start("").await;
    cloud.succeeds(cloud.bulk("cpu", &["n"], json!({})).await).await;
    let write = |text: String| cloud.event(json!({"kind": "console", "vm": "n", "text": text}));
    write("one\n".into()).await;
    assert_eq!(cloud.get("Z/instances/n/serialPort").await["contents"], "one\n");
    write("é".repeat(1 << 19) + "!").await;
    let all = cloud.get("Z/instances/n/serialPort").await;
    assert_eq!((&all["start"], &all["next"]), (&json!("6"), &json!(((1 << 20) + 5).to_string())));
    assert_eq!(cloud.get("Z/instances/n/serialPort?start=-4").await["contents"], "é!");
}
