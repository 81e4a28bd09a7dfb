package sandbox

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// A sandbox is made by this same program, run under these names, one below the other.
const (
	// parentName is needed because the agent, which hides its memory, cannot write the id maps of its own child.
	parentName = "muster-sandbox"
	// mounterName covers the paths. Its child, the holder, gets a second pair of
	// namespaces, in which the kernel lets not even root take the covers off.
	mounterName = "muster-sandbox-mounts"

	self = "/proc/self/exe"
)

// Doing this in init lets any program that runs tasks, including a test, make sandboxes.
func init() {
	if len(os.Args) != 2 {
		return
	}
	var err error
	switch os.Args[0] {
	case parentName:
		err = startMounter(os.Args[1])
	case mounterName:
		err = mountAndHold(os.Args[1])
	default:
		return
	}
	if err != nil {
		fmt.Println(err)
	}
	syscall.Exit(0) // os.Exit lingers under the race detector
}

// New makes a sandbox, which the caller closes.
func New(view View) (*Sandbox, error) {
	nsenter, err := exec.LookPath("nsenter")
	if err != nil {
		return nil, fmt.Errorf("util-linux's nsenter is needed: %w", err)
	}
	if os.Geteuid() == 0 { // inside, root is held to the limit on locked memory, which RDMA needs
		_ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY})
	}
	encoded, err := json.Marshal(view)
	if err != nil {
		return nil, err
	}
	s := &Sandbox{nsenter: nsenter, parent: &exec.Cmd{
		Path: self, Args: []string{parentName, string(encoded)}, Env: []string{}, Dir: "/",
		SysProcAttr: &syscall.SysProcAttr{Setsid: true}, // it is spared the agent's Ctrl-C
	}}
	if s.stdin, err = s.parent.StdinPipe(); err != nil {
		return nil, err
	}
	stdout, err := s.parent.StdoutPipe()
	if err != nil {
		_ = s.stdin.Close()
		return nil, err
	}
	if err := s.parent.Start(); err != nil {
		return nil, err
	}
	// The one line is the holder's process id, or else what went wrong.
	line, _ := bufio.NewReader(stdout).ReadString('\n')
	if s.holder, err = strconv.Atoi(strings.TrimSpace(line)); err != nil {
		s.Close()
		return nil, errors.New(cmp.Or(strings.TrimSpace(line), "the sandbox's process ended"))
	}
	return s, nil
}

func startMounter(view string) error {
	mounter := &exec.Cmd{Path: self, Args: []string{mounterName, view}, Stdout: os.Stdout}
	if err := startInNamespaces(mounter, unix.CAP_SYS_ADMIN); err != nil {
		return err
	}
	return mounter.Wait()
}

func mountAndHold(encoded string) error {
	var view View
	if err := json.Unmarshal([]byte(encoded), &view); err != nil {
		return err
	}
	if err := view.mount(); err != nil {
		return err
	}
	holder := exec.Command("/bin/bash", "-p", "-c", "read")
	if err := startInNamespaces(holder); err != nil {
		return err
	}
	fmt.Println(holder.Process.Pid)
	// Until it is waited for, no other process can get its id.
	_, _ = io.Copy(io.Discard, os.Stdin)
	_, _ = holder.Process.Kill(), holder.Wait() // it may have been stopped
	return nil
}

// startInNamespaces starts a command in a new user and mount namespace, which still receives the machine's later
// mounts.
func startInNamespaces(cmd *exec.Cmd, capabilities ...uintptr) error {
	attr := &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS}
	if uid, gid := os.Geteuid(), os.Getegid(); uid == 0 {
		setgroups, _ := os.ReadFile("/proc/self/setgroups") // if it is missing, so are user namespaces
		attr.GidMappingsEnableSetgroups = strings.HasPrefix(string(setgroups), "allow")
		attr.UidMappings, attr.GidMappings = everyID("/proc/self/uid_map"), everyID("/proc/self/gid_map")
	} else {
		attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}}
		attr.AmbientCaps = capabilities
	}
	cmd.Stdin, cmd.SysProcAttr = os.Stdin, attr
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("make a user namespace: %w", cmp.Or(errors.Unwrap(err), err))
	}
	return nil
}

// everyID maps each id that this process's namespace has to itself.
func everyID(idMap string) (ids []syscall.SysProcIDMap) {
	text, _ := os.ReadFile(idMap) // if it is missing, so are user namespaces
	for line := range strings.Lines(string(text)) {
		var first, outside, count int
		if _, err := fmt.Sscan(line, &first, &outside, &count); err == nil {
			ids = append(ids, syscall.SysProcIDMap{ContainerID: first, HostID: first, Size: count})
		}
	}
	return ids
}

// pin returns a path that leads to a folder even once it is covered. The file stays open until the process ends.
func pin(folder string) (string, error) {
	fd, err := unix.Open(folder, unix.O_PATH|unix.O_CLOEXEC, 0)
	return fmt.Sprint("/proc/self/fd/", fd), err
}

func (v View) mount() (err error) {
	kept := make([]string, len(v.Keep))
	for i, folder := range v.Keep {
		if kept[i], err = pin(folder); err != nil {
			return fmt.Errorf("open %s: %w", folder, err)
		}
	}
	var covers []string
	for _, path := range v.Hide {
		info, err := os.Stat(path)
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, fs.ErrPermission), errors.Is(err, unix.ENOTDIR):
			continue
		case err != nil:
		case info.Mode().IsRegular():
			err = unix.Mount(os.DevNull, path, "", unix.MS_BIND, "")
		case info.IsDir():
			if err = unix.Mount("muster", path, "tmpfs", 0, "mode=755"); err == nil {
				var cover string
				cover, err = pin(path)
				covers = append(covers, cover)
			}
		}
		if err != nil {
			return fmt.Errorf("cover %s: %w", path, err)
		}
	}
	for i, folder := range v.Keep {
		err := cmp.Or(os.MkdirAll(folder, 0o755), unix.Mount(kept[i], folder, "", unix.MS_BIND|unix.MS_REC, ""))
		if err != nil {
			return fmt.Errorf("mount %s: %w", folder, err)
		}
	}
	// A cover is made read-only, since anything written to it would be lost silently.
	for _, cover := range covers {
		if err := unix.Mount("", cover, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""); err != nil {
			return fmt.Errorf("make a cover read-only: %w", err)
		}
	}
	return nil
}
