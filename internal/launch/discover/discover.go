// Package discover finds a process's place in its job from what a scheduler has
// left in its environment. It reads nothing but the Host that it is given.
package discover

import (
	"fmt"
	"strconv"
	"strings"
)

// Host is what a process can see of its surroundings.
type Host struct {
	Getenv   func(name string) string
	ReadFile func(path string) ([]byte, error)
	Name     string
}

// Place is where a scheduler has put this process. Each process that it starts
// is one node of the run, even where several share a machine.
type Place struct {
	// Scheduler is a name for people, such as "Slurm".
	Scheduler string
	// RunID and Nodes are zero if the scheduler does not tell.
	RunID string
	Nodes int
	// NodeRank is this process's place among Nodes, and Ranks how many it is to start.
	NodeRank, Ranks int
	// This process is number LocalTask of the LocalTasks on its machine.
	LocalTask, LocalTasks int
	// Its machine is number Machine of Machines. Both are zero unless tasks share
	// machines, and the scheduler numbers those.
	Machine, Machines int
}

// Find returns nil if no scheduler has placed this process. Where one runs inside
// another, as mpirun in a Slurm job, the inner one counts.
func Find(host Host) (*Place, error) {
	env := &variables{Host: host}
	var task *Place
	for _, scheduler := range []func(*variables) *Place{openMPI, slurm, kubernetes} {
		if task = scheduler(env); env.err != nil {
			return nil, env.err
		} else if task != nil {
			break
		}
	}
	// Philly knows more than an mpirun that has started one task in each container.
	container, err := philly(host, task)
	if container != nil || err != nil {
		return container, err
	}
	return task, nil
}

// LocalEnv returns the settings that number a rank among all those on its
// machine, by which it picks a device. ranks is how many each task starts.
func (p *Place) LocalEnv(localRank, ranks int) []string {
	env := []string{fmt.Sprint("LOCAL_RANK=", p.LocalTask*ranks+localRank),
		fmt.Sprint("LOCAL_WORLD_SIZE=", p.LocalTasks*ranks)}
	if p.Machines > 0 {
		env = append(env, fmt.Sprint("GROUP_RANK=", p.Machine), fmt.Sprint("GROUP_WORLD_SIZE=", p.Machines))
	}
	return env
}

// variables reads the environment, and keeps the first error.
type variables struct {
	Host
	err error
}

func (v *variables) failf(format string, args ...any) {
	if v.err == nil {
		v.err = fmt.Errorf(format, args...)
	}
}

// text returns the first of the variables that is set, and its name.
func (v *variables) text(names ...string) (value, name string) {
	for _, name := range names {
		if value := strings.TrimSpace(v.Getenv(name)); value != "" {
			return value, name
		}
	}
	return "", ""
}

func (v *variables) has(names ...string) bool {
	value, _ := v.text(names...)
	return value != ""
}

// number is text for a whole number.
func (v *variables) number(otherwise int, names ...string) int {
	value, name := v.text(names...)
	if value == "" {
		return otherwise
	}
	n, err := strconv.ParseUint(value, 10, 31)
	if err != nil {
		v.failf("%s is %q, which is not a count or a rank", name, value)
	}
	return int(n)
}

// index returns a number that must be below size, which is a count of what.
func (v *variables) index(size int, what string, names ...string) int {
	n := v.number(0, names...)
	if _, name := v.text(names...); name != "" && n >= size {
		v.failf("%s is %d, but the environment counts %d %s", name, n, size, what)
	}
	return n
}
