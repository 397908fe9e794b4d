# A stand-alone Envoy that asks the endpoint picker where to send each request. See docs/gateway.md.
static_resources:
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: 10000}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: inference
                # The picker has its own limits on the wait in the queue and for each token.
                stream_idle_timeout: 3600s
                route_config:
                  virtual_hosts:
                    - name: inference
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route:
                            cluster: engines
                            timeout: 0s
                            # Each retry goes to the next of `picker.fallbacks`.
                            retry_policy: {retry_on: "connect-failure,reset-before-request", num_retries: 2}
                          # A larger body is sent, but cannot be retried.
                          request_body_buffer_limit: 67108864
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: picker}
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                      metadata_options:
                        forwarding_namespaces: {untyped: [envoy.lb, envoy.lb.subset_hint]}
                        receiving_namespaces: {untyped: [envoy.lb]}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: engines
      connect_timeout: 5s
      # Envoy's own limit is 1,024 open requests, and 3 retries at a time.
      circuit_breakers:
        thresholds: [{max_connections: 100000, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http_protocol_options: {}}
          # The engines' servers drop a connection that has been idle for five seconds.
          common_http_protocol_options: {idle_timeout: 4s}
      load_balancing_policy:
        policies:
          - typed_extension_config:
              name: envoy.load_balancing_policies.override_host
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.override_host.v3.OverrideHost
                override_host_sources:
                  - metadata: {key: envoy.lb, path: [{key: x-gateway-destination-endpoint}]}
                selected_host_key: {key: envoy.lb, path: [{key: x-gateway-destination-endpoint-served}]}
                # For when the picker's list is used up. No engine is in this subset, so the request fails.
                # A policy that chose one could send the request to another model, or outside the subset hint.
                fallback_policy:
                  policies:
                    - typed_extension_config:
                        name: envoy.load_balancing_policies.subset
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.subset.v3.Subset
                          fallback_policy: NO_FALLBACK
                          subset_selectors: [{keys: [unused]}]
                          subset_lb_policy:
                            policies:
                              - typed_extension_config:
                                  name: envoy.load_balancing_policies.random
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.random.v3.Random
      load_assignment:
        cluster_name: engines
        endpoints:
          # The same engines as the coordinator has, by IP address.
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8000}}}
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8001}}}

    - name: picker
      connect_timeout: 5s
      circuit_breakers:
        thresholds: [{max_connections: 100000, max_pending_requests: 100000, max_requests: 100000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9002}}}
