package discover

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/muster/muster/internal/util/textfile"
)

// namedContainers bounds the containers in a message.
const namedContainers = 8

type container struct {
	name        string
	index, gpus int
	sshd        netip.AddrPort
}

// philly returns nil outside Philly, and for a task that has no container to itself.
func philly(host Host, task *Place) (*Place, error) {
	path := strings.TrimSpace(host.Getenv("PHILLY_RUNTIME_CONFIG"))
	if path == "" {
		return nil, nil
	}
	text, err := host.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read PHILLY_RUNTIME_CONFIG: %w", err)
	}
	containers, err := parseContainers(text)
	if err != nil {
		return nil, fmt.Errorf("PHILLY_RUNTIME_CONFIG names %s, in which %w", path, err)
	}
	digest := sha256.New()
	for _, c := range containers {
		fmt.Fprintln(digest, c.name, c.sshd)
	}
	runID := fmt.Sprintf("philly-%x", digest.Sum(nil)[:6])
	if task != nil && task.Nodes != 0 && task.Nodes != len(containers) {
		task.RunID = cmp.Or(task.RunID, runID)
		return nil, nil
	}
	rank, err := findOwn(containers, host.Getenv("SSH_CONNECTION"))
	if err != nil {
		return nil, fmt.Errorf("cannot find this container in %s: %w", path, err)
	}
	return &Place{Scheduler: "Philly", RunID: runID, Nodes: len(containers), NodeRank: rank,
		Ranks: containers[rank].gpus, LocalTasks: 1}, nil
}

func findOwn(containers []container, sshConnection string) (int, error) {
	fields := strings.Fields(sshConnection)
	if len(fields) != 4 {
		return 0, fmt.Errorf("SSH_CONNECTION is %q, and not the client's and the server's address and port", sshConnection)
	}
	own, err := addrPort(fields[2], fields[3])
	if err != nil {
		return 0, fmt.Errorf("SSH_CONNECTION is %q: %w", sshConnection, err)
	}
	if i := slices.IndexFunc(containers, func(c container) bool { return c.sshd == own }); i >= 0 {
		return i, nil
	}
	var listed []string
	for _, c := range containers[:min(len(containers), namedContainers)] {
		listed = append(listed, c.sshd.String())
	}
	if rest := len(containers) - len(listed); rest > 0 {
		listed = append(listed, fmt.Sprint("and ", rest, " more"))
	}
	return 0, fmt.Errorf("SSH_CONNECTION puts it at %s, but the file has %s", own, strings.Join(listed, ", "))
}

// parseContainers returns them in order of index. Its errors continue "a file in which".
func parseContainers(text []byte) ([]container, error) {
	text, err := textfile.Decode(text)
	if err != nil {
		return nil, fmt.Errorf("the text cannot be decoded: %w", err)
	}
	var config struct {
		Containers map[string]map[string]json.RawMessage `json:"containers"`
	}
	err = json.Unmarshal(text, &config)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, fmt.Errorf("line %d is not JSON: %w", 1+bytes.Count(text[:max(syntax.Offset-1, 0)], []byte("\n")), err)
	}
	if err != nil || len(config.Containers) == 0 {
		return nil, errors.New(`there is no "containers" map with an object for each container`)
	}

	var containers []container
	byIndex, bySSHD := map[int]string{}, map[netip.AddrPort]string{}
	for _, name := range slices.Sorted(maps.Keys(config.Containers)) {
		c, err := parseContainer(name, config.Containers[name])
		if err != nil {
			return nil, fmt.Errorf("container %q %w", name, err)
		}
		if other, taken := byIndex[c.index]; taken {
			return nil, fmt.Errorf("containers %q and %q both have index %d", other, name, c.index)
		}
		if other, taken := bySSHD[c.sshd]; taken {
			return nil, fmt.Errorf("containers %q and %q are both at %s", other, name, c.sshd)
		}
		containers = append(containers, c)
		byIndex[c.index] = name
		bySSHD[c.sshd] = name
	}
	slices.SortFunc(containers, func(a, b container) int { return cmp.Compare(a.index, b.index) })
	return containers, nil
}

func parseContainer(name string, fields map[string]json.RawMessage) (c container, err error) {
	// The file has no schema, so a number may be in quotes.
	text := func(field string) string {
		value := string(fields[field])
		_ = json.Unmarshal(fields[field], &value) // which leaves all but a string as it is
		if value = strings.TrimSpace(value); value == "" || value == "null" {
			err = cmp.Or(err, fmt.Errorf("has no %q", field))
		}
		return value
	}
	number := func(field string) int {
		value := text(field)
		n, problem := strconv.ParseUint(strings.TrimSuffix(value, ".0"), 10, 31)
		if problem != nil {
			err = cmp.Or(err, fmt.Errorf("has %q for %q, which must be a whole number", value, field))
		}
		return int(n)
	}
	c = container{name: name, index: number("index"), gpus: number("containerGpuCount")}
	ip, port := text("ip"), number("sshdPort")
	if err != nil {
		return c, err
	}
	if c.sshd, err = addrPort(ip, strconv.Itoa(port)); err != nil {
		return c, fmt.Errorf(`has a bad "ip" or "sshdPort": %w`, err)
	}
	return c, nil
}

// addrPort returns one value for all the ways to write an address.
func addrPort(ip, port string) (netip.AddrPort, error) {
	addr, err := netip.ParseAddr(strings.Trim(ip, "[]"))
	if err != nil {
		return netip.AddrPort{}, fmt.Errorf("%q is not an IP address", ip)
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil {
		return netip.AddrPort{}, fmt.Errorf("%q is not a port", port)
	}
	return netip.AddrPortFrom(addr.Unmap().WithZone(""), uint16(number)), nil
}
