//! The paths, and their answers.

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use serde_json::json;
use tokio::net::TcpListener;

use super::latest::LatestStatus;
use crate::{bridge::Replica, migrate::Migration};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

struct Site {
    gateway: Arc<Replica>,
    status: Arc<LatestStatus>,
}

pub async fn serve(listener: TcpListener, gateway: Arc<Replica>, migration: Migration) -> std::io::Result<()> {
    let asset = |kind: &'static str, text: &'static str| get(move || async move { page(kind, text) });
    let routes = Router::new()
        .route("/", asset("text/html; charset=utf-8", include_str!("board.html")))
        .route("/board.css", asset("text/css; charset=utf-8", include_str!("board.css")))
        .route("/board.js", asset("text/javascript; charset=utf-8", include_str!("board.js")))
        .route("/status", get(status))
        // Alive means that the process answers. No outage elsewhere is a reason to restart it.
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics));
    axum::serve(listener, routes.with_state(Arc::new(Site { gateway, status: LatestStatus::new(migration) }))).await
}

fn page(kind: &'static str, body: impl IntoResponse) -> Response {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, body).into_response()
}

async fn ready(State(site): State<Arc<Site>>) -> impl IntoResponse {
    let problems = site.gateway.problems();
    let (code, text) = if problems.is_empty() {
        (StatusCode::OK, "ready".into())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n"))
    };
    (code, page("text/plain; charset=utf-8", text + "\n"))
}

async fn metrics(State(site): State<Arc<Site>>) -> Response {
    page("application/openmetrics-text; version=1.0.0; charset=utf-8", site.gateway.metrics_text())
}

async fn status(State(site): State<Arc<Site>>) -> impl IntoResponse {
    let (code, body) = match site.status.get().await {
        Ok(status) => (StatusCode::OK, status),
        Err(error) => {
            (StatusCode::SERVICE_UNAVAILABLE, json!({"error": error, "stopped": site.gateway.stopped_queues()}))
        }
    };
    (code, page("application/json", body.to_string()))
}
