// The page and the API share one origin, so the browser needs no CORS.
export default {
  server: { proxy: { "/v1": process.env.HANDRAIL_URL ?? "http://127.0.0.1:8000" } },
};
