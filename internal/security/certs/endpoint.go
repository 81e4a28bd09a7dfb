package certs

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
)

// ParseEndpoint returns an endpoint's host:port, and whether to use TLS. A URL's scheme decides that. An endpoint
// without a scheme uses TLS if any TLS option is set.
func ParseEndpoint(endpoint string, options ClientOptions) (address string, secure bool, err error) {
	if strings.Contains(endpoint, "@") {
		return "", false, errors.New("an endpoint cannot carry a user or a password")
	}
	address = strings.TrimSpace(endpoint)
	secure = options != ClientOptions{}
	if parsed, err := url.Parse(address); err == nil && strings.Contains(address, "://") {
		if parsed.Scheme != "http" && parsed.Scheme != "https" {
			return "", false, fmt.Errorf("the endpoint %q has the scheme %s; only http and https are supported",
				endpoint, parsed.Scheme)
		}
		address, secure = parsed.Host, parsed.Scheme == "https"
	}
	host, port, err := net.SplitHostPort(address)
	if number, _ := strconv.ParseUint(port, 10, 32); err != nil || host == "" || number == 0 || number > 65535 {
		return "", false, fmt.Errorf("the endpoint %q is neither host:port nor http[s]://host:port", endpoint)
	}
	return address, secure, nil
}
