package link

import (
	"fmt"
	"net"
	"slices"

	pb "github.com/muster/muster/proto/muster/v1"
)

// maxLearned bounds the endpoints that are taken from a directory.
const maxLearned = 64

// learn replaces the learned endpoints with the voters in the current member's directory. Configured endpoints are
// never removed.
//
// It does so only if that member was reached at an address that it advertises. Otherwise a tunnel, load balancer or
// proxy is in between, and the advertised addresses would bypass it or lead somewhere else.
func (l *Link) learn() {
	c := l.current
	if l.fixed || c == nil || c.directory == nil {
		return
	}
	directory := c.directory
	c.directory = nil
	isCurrent := func(e *endpoint) bool { return e.addr == c.endpoint.addr || e.addr == c.remote }
	if !slices.ContainsFunc(l.usable(c, directory.GetOwnUrls()), isCurrent) {
		return
	}
	voters := l.usable(c, directory.GetVoterUrls())
	for _, voter := range voters[:min(len(voters), maxLearned)] {
		if !slices.ContainsFunc(l.endpoints, voter.isAt) {
			voter.learned = true
			l.endpoints = append(l.endpoints, voter)
		}
	}
	l.endpoints = slices.DeleteFunc(l.endpoints, func(e *endpoint) bool {
		e.retired = e != c.endpoint && !slices.ContainsFunc(voters, e.isAt)
		if e.learned && e.retired && e.stop != nil {
			e.stop()
		}
		return e.learned && e.retired
	})
	l.cluster = c.health.GetClusterId()
	l.preferred = slices.Index(l.endpoints, c.endpoint)
}

func (e *endpoint) isAt(other *endpoint) bool { return e.addr == other.addr }

// usable omits URLs whose use of TLS differs from c's, and loopback URLs of a member on another host.
func (l *Link) usable(c *connection, urls []string) (endpoints []*endpoint) {
	for _, url := range urls {
		e, err := l.parseEndpoint(url)
		if err == nil && e.secure == c.endpoint.secure && (c.local.IsLoopback() || !isLocal(e.addr)) {
			endpoints = append(endpoints, e)
		}
	}
	return endpoints
}

func isLocal(addr string) bool {
	host, _, _ := net.SplitHostPort(addr)
	ip := net.ParseIP(host)
	return host == "localhost" || ip.IsLoopback() || ip.IsUnspecified()
}

// noteHealth records a directory. It closes the connection if a learned address now belongs to another cluster.
func (c *connection) noteHealth(health *pb.Health) {
	if l := c.link; c.endpoint.learned && health.GetClusterId() != l.cluster {
		c.end(fmt.Errorf("it belongs to cluster %x, not %x", health.GetClusterId(), l.cluster))
	} else if health.GetDirectory() != nil {
		c.directory = health.GetDirectory()
		l.changed.Raise()
	}
}
