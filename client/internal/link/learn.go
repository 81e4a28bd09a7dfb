package link

import (
	"fmt"
	"net"
	"slices"

	pb "github.com/muster/muster/proto/muster/v1"
)

// maxLearned bounds the endpoints that are taken from a directory.
const maxLearned = 64

// learn replaces the learned endpoints with the voters in the directory of the
// member in use. Those that were given stay for good.
//
// It does so only if that member was reached at an address that it advertises.
// Otherwise a tunnel, a balancer or a proxy stands between, and the advertised
// addresses would go round it, or lead somewhere else altogether.
func (l *Link) learn() {
	c := l.current
	if l.fixed || c == nil || c.directory == nil {
		return
	}
	directory := c.directory
	c.directory = nil
	if !slices.ContainsFunc(l.usable(c, directory.GetOwnUrls()), func(e *endpoint) bool { return e.addr == c.endpoint.addr || e.addr == c.remote }) {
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
	l.cluster, l.preferred = c.health.GetClusterId(), slices.Index(l.endpoints, c.endpoint)
}

func (e *endpoint) isAt(other *endpoint) bool { return e.addr == other.addr }

// usable leaves out URLs that have TLS where c has none or the reverse, and
// those that mean something else on another host.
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

// heed takes note of a directory, and ends the connection to a learned address
// that has since passed to another cluster.
func (c *connection) heed(health *pb.Health) {
	if l := c.link; c.endpoint.learned && health.GetClusterId() != l.cluster {
		c.end(fmt.Errorf("it belongs to cluster %x, not %x", health.GetClusterId(), l.cluster))
	} else if health.GetDirectory() != nil {
		c.directory = health.GetDirectory()
		l.changed.Raise()
	}
}
